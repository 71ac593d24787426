"""Results as JSON lines on standard output."""

import sys
from collections.abc import Sequence

from gridcep.connectors.live.contract import Result


class StandardOutputSink:
    batch_size = 1_000
    columns = ()

    def send(self, results: Sequence[Result]) -> None:
        # A stream of its own, so that a reader that has stalled cannot hold a lock which the exit needs.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            stream.writelines(result.payload + b"\n" for result in results)

    def close(self) -> None:
        pass
