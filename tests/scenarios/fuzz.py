"""Runs many scenarios: python -m tests.scenarios.fuzz cluster --seeds 2000"""

import argparse
import logging
import multiprocessing
import signal
import sys
import time
import traceback

from tests.scenarios.modes import MODES, check

_HANG_SECONDS = 60


def attempt(case):
    """Why it failed, if it did, and its processor time."""
    began = time.process_time()
    logging.disable()
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, _HANG_SECONDS)
    try:
        check(*case)
    except Exception:
        return traceback.format_exc(limit=-5), time.process_time() - began
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None, time.process_time() - began


def _give_up(*_):
    raise RuntimeError(f"No end after {_HANG_SECONDS} s of processor time.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="+", choices=MODES)
    parser.add_argument("--seeds", type=int, default=100, help="how many, in each mode")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=2)
    given = parser.parse_args()
    seeds, is_sound = range(given.first, given.first + given.seeds), True
    with multiprocessing.get_context("spawn").Pool(given.processes) as pool:
        for mode in given.modes:
            failed, seconds = [], 0.0
            for seed, (failure, took) in zip(
                seeds, pool.imap(attempt, [(mode, s) for s in seeds]), strict=True
            ):
                seconds += took
                if failure is not None:
                    failed.append(seed)
                    print(failure, flush=True)
            agreeing = f"{len(seeds) - len(failed)} of {len(seeds)} agree with run"
            print(f"{mode}: {agreeing}, in {seconds:.0f} s of processor time. Failed: {failed}", flush=True)
            is_sound = is_sound and not failed
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
