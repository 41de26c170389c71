"""The two processes of `killcord run`.

    shell ── front ── supervisor ── the agent ── ...

The front and the agent stay in the shell's process group, so the terminal, Ctrl-C and Ctrl-Z work as they would without
killcord. The supervisor leaves that group, and so goes on watching while the job is suspended. If either of the two
dies, the other ends the agent.
"""

import os
import signal
import sys
from typing import Final, NoReturn

from killcord.enforce import linux
from killcord.enforce.tree import Tree, can_list_children, shell_status
from killcord.errors import KillcordError

_FROM_TERMINAL: Final = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
PASSED_ON: Final = {*_FROM_TERMINAL, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


def fork_supervisor() -> int:
    """Returns only in the supervisor, with the front's process id. Call it before any thread starts."""
    if not can_list_children():
        raise KillcordError("`killcord run` needs /proc, and a kernel built with CONFIG_PROC_CHILDREN")
    linux.adopt_orphans()
    linux.hide_memory()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the kernel would discard exit statuses
    front, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
    if supervisor := os.fork():
        _stand_in_for(supervisor)
    linux.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return front


def leave_job() -> None:
    """For the supervisor, once the agent has started."""
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it still writes to the terminal
    os.setpgid(0, 0)


def _stand_in_for(supervisor: int) -> NoReturn:
    while True:
        received = signal.sigwaitinfo({*PASSED_ON, signal.SIGCHLD})
        if received.si_signo == signal.SIGCHLD:
            _attend_to(supervisor)
        # The terminal signals the whole group, so the agent has had those already. The kernel's codes are positive.
        elif received.si_signo not in _FROM_TERMINAL or received.si_code <= 0:
            os.kill(supervisor, received.si_signo)


def _attend_to(supervisor: int) -> None:
    while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
        pid, status = change
        if pid != supervisor:
            continue
        if os.WIFSTOPPED(status):
            os.kill(supervisor, signal.SIGCONT)
            continue
        if os.WIFSIGNALED(status):
            Tree().end()
        sys.exit(shell_status(status))
