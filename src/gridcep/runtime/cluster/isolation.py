"""Puts a process into a network namespace of its own, in which there is only loopback.

Run as a script, it enters one and then becomes the command in its arguments. That has to happen in a
fresh process, since one that has threads cannot enter a user namespace.
"""

import ctypes
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
_SET_FLAGS, _UP = 0x8914, 1


def is_isolated() -> bool:
    """Whether no interface but loopback has a route. Some kernels put idle tunnels in every namespace."""
    if sys.platform != "linux":
        return False
    names = {name for _, name in socket.if_nameindex()} - {"lo"}
    tables = (Path("/proc/thread-self/net", table) for table in ("route", "ipv6_route"))
    return not names or not names & {word for t in tables if t.exists() for word in t.read_text().split()}


def isolated(command: Sequence[str]) -> list[str] | None:
    """The command that runs this one without a network; None if the system does not allow that."""
    script = [sys.executable, "-I", "-S", __file__]
    if sys.platform != "linux" or subprocess.run(script, capture_output=True).returncode:
        return None
    return [*script, *command]


def isolate_this_process() -> None:
    """Starts the program again without a network, if it has one and the system allows that."""
    if not is_isolated() and (command := isolated([sys.executable, *sys.orig_argv[1:]])):
        sys.stdout.flush()
        os.execv(command[0], command)


def _enter() -> None:
    import fcntl

    unshare, user, group = ctypes.CDLL(None, use_errno=True).unshare, os.geteuid(), os.getegid()
    if unshare(_NEW_NETWORK):
        if unshare(_NEW_USER | _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "unshare")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if not is_isolated():
        raise OSError("the new namespace has a route")


if __name__ == "__main__":
    _enter()
    if sys.argv[1:]:
        os.execvp(sys.argv[1], sys.argv[1:])
