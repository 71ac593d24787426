"""Wakes a thread that waits on descriptors."""

import socket
from contextlib import suppress


class Wakeup:
    """Its descriptor is readable from `ring` until `clear`. Any thread, or a signal handler, may ring it."""

    def __init__(self) -> None:
        self._sleeper, self._waker = socket.socketpair()
        self._sleeper.setblocking(False)
        self._waker.setblocking(False)

    def fileno(self) -> int:
        return self._sleeper.fileno()

    def ring(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._sleeper.recv(4096)

    def close(self) -> None:
        self._sleeper.close()
        self._waker.close()
