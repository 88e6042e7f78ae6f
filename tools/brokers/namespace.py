"""Moves this process into a network namespace with nothing but loopback, from which no other host can be reached."""

import ctypes
import os
import socket
import subprocess
import sys
from pathlib import Path

_CLONE_NEWNET, _CLONE_NEWUSER = 0x40000000, 0x10000000


def enter() -> None:
    """Takes along the threads and processes that start later, so call it first. Raises OSError where it cannot."""
    if sys.platform != "linux":
        raise OSError("network namespaces need Linux")
    try:
        _unshare(_CLONE_NEWNET)
    except PermissionError:
        _become_root_of_own_namespace()
    # Only once inside can loopback be brought up.
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    subprocess.run(["ip", "link", "set", "lo", "up"], env={"PATH": path}, check=True)


def has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def _become_root_of_own_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    _unshare(_CLONE_NEWUSER | _CLONE_NEWNET)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    os.environ["LOGNAME"] = os.environ["USER"] = "root"


def _unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
