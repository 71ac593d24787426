"""How `gridcep status` and `gridcep stop` reach a deployment: by two files in its state folder."""

import fcntl
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from gridcep.model.errors import DataError, ProgramError

_VERSION = 1
_STATUS, _STOP = "deployment.json", "stop"
_STATUS_SECONDS = 2.0
_LOOK_SECONDS = 0.2


class Control:
    """The deployment's side. Make it only while holding the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._look_at = self._publish_at = 0.0
        (folder / _STOP).unlink(missing_ok=True)

    def is_stop_wanted(self) -> bool:
        if time.monotonic() < self._look_at:
            return False
        self._look_at = time.monotonic() + _LOOK_SECONDS
        return (self._folder / _STOP).exists()

    def publish(self, status: Callable[[], dict[str, Any]], *, now: bool = False) -> None:
        """Now and then. A full disk is the checkpoint's to report."""
        if not now and time.monotonic() < self._publish_at:
            return
        document = msgspec.json.encode({"format": _VERSION, "written_at": time.time(), **status()})
        self._publish_at = time.monotonic() + _STATUS_SECONDS
        draft = self._folder / f"{_STATUS}.draft"
        with suppress(OSError):
            draft.write_bytes(document)
            draft.replace(self._folder / _STATUS)


def is_running(folder: Path) -> bool:
    """A deployment holds the folder's lock for as long as its process lives."""
    try:
        with (folder / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def read_status(folder: Path) -> dict[str, Any]:
    try:
        status = msgspec.json.decode((folder / _STATUS).read_bytes(), type=dict[str, Any])
    except (FileNotFoundError, NotADirectoryError):
        raise ProgramError(f'{folder} is not the --state of a "gridcep deploy" that has started.') from None
    except msgspec.MsgspecError as error:
        raise DataError(f"{folder / _STATUS} is damaged: {error}") from None
    if status.get("format") != _VERSION:
        raise DataError(f"{folder / _STATUS} is from another version of gridcep.")
    return {**status, "running": is_running(folder)}


def stop(folder: Path, seconds: float) -> bool:
    """Waits until the deployment has let go of its folder. False if none was running."""
    if not read_status(folder)["running"]:
        return False
    give_up_at = time.monotonic() + seconds
    while is_running(folder):
        # Each time, since a deployment that is still starting takes it for a leftover and removes it.
        (folder / _STOP).touch()
        if time.monotonic() > give_up_at:
            raise DataError(f"The deployment was asked to stop, but is still running after {seconds:g} s.")
        time.sleep(_LOOK_SECONDS)
    (folder / _STOP).unlink(missing_ok=True)
    return True
