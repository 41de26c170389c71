"""All of this process's descendants.

It relies on `linux.adopt_orphans`. Every descendant then has an ancestor among this process's children, so the
kernel's word that there are no children proves that the whole tree is gone.
"""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

_PATIENCE: Final = 10
_PAUSE: Final = 0.002
_MAX_SWEEPS: Final = 100


class Tree:
    def __init__(self) -> None:
        self.leader: int | None = None
        self.status: int | None = None
        """The leader's, once it has exited, as a shell would give it."""

    def reap(self) -> bool:
        """Collect the children that have exited. Returns whether any is left."""
        try:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == self.leader:
                    self.leader, self.status = None, shell_status(exited[1])
        except ChildProcessError:
            return False
        return True

    def signal_leader(self, number: int) -> None:
        if self.leader is not None:
            _send(self.leader, number)

    def signal_all(self, number: int) -> set[int]:
        """Each is signalled before its children are listed, so that a stopped or killed one can add no more."""
        reached: set[int] = set()
        waiting = list(_children_of(os.getpid()))
        while waiting:
            if (pid := waiting.pop()) not in reached:
                _send(pid, number)
                reached.add(pid)
                waiting += _children_of(pid)
        return reached

    def pause(self) -> set[int]:
        """Stop them all, sweeping again for any that was being forked."""
        stopped: set[int] = set()
        for _ in range(_MAX_SWEEPS):
            if (reached := self.signal_all(signal.SIGSTOP)) <= stopped:
                break
            stopped |= reached
        return stopped

    def resume(self) -> None:
        self.signal_all(signal.SIGCONT)

    def end(self, grace: float = 0) -> bool:
        """SIGTERM, and SIGKILL for what is left after `grace` seconds. Returns whether all are gone."""
        if grace and self.reap():
            # Paused, the tree holds still to be listed, and no parent exits before its children are found.
            self.pause()
            self.signal_all(signal.SIGTERM)
            self.resume()
            deadline = time.monotonic() + grace
            while self.reap() and time.monotonic() < deadline:
                time.sleep(_PAUSE)
        deadline = time.monotonic() + _PATIENCE
        while self.reap():
            if time.monotonic() > deadline:
                return False
            self.signal_all(signal.SIGKILL)
            time.sleep(_PAUSE)
        return True


def shell_status(wait_status: int) -> int:
    """
    >>> shell_status(3 << 8), shell_status(signal.SIGTERM)
    (3, 143)
    """
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def can_list_children() -> bool:
    return Path("/proc/thread-self/children").exists()


def _children_of(pid: int) -> Iterator[int]:
    with suppress(OSError):  # it may exit at any moment, and so may each of its threads
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                yield from map(int, (thread / "children").read_bytes().split())


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # one that cannot be killed shows as left over
        os.kill(pid, number)
