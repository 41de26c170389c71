"""The system calls that Python 3.11 does not wrap."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

_PR_SET_DUMPABLE: Final = 4
_PR_SET_CHILD_SUBREAPER: Final = 36
_PR_SET_NO_NEW_PRIVS: Final = 38
_CLONE_NEWNET: Final = 0x40000000

_Result = TypeVar("_Result")


def adopt_orphans() -> None:
    """A descendant whose parent exits becomes this process's child, not init's, so none can detach."""
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def hide_memory() -> None:
    """Other processes of the same user can then neither trace this one nor read its environment."""
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def forbid_new_privileges() -> None:
    """sudo and other setuid programs gain nothing in whatever the calling thread starts."""
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def new_network_namespace() -> int:
    """A descriptor of an empty namespace, which lasts while it is open or a process is inside."""

    def make() -> int:
        _call("unshare", _CLONE_NEWNET)
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    return in_namespace(None, make)


def in_namespace(namespace: int | None, work: Callable[[], _Result]) -> _Result:
    """Do some work on a thread of its own. The sockets and processes that it makes stay in the network namespace."""

    def enter() -> _Result:
        if namespace is not None:
            _call("setns", namespace, _CLONE_NEWNET)
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter).result()


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*map(ctypes.c_ulong, arguments)) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
