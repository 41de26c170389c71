"""Starting and stopping the monitor that runs in the background for the hook."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Final

from killcord.adapters.claude_code.client import NothingListens, Unanswered, connect

POLICY: Final = "claude-code.yaml"
LOG: Final = "claude-code.log"
RUNNING: Final = "claude-code.running"
"""The monitor lives while this file does. A process id would name some other process after a reboot."""

PYTHON: Final = (sys.executable, "-E", "-P", "-m")
"""Hooks run in the project's folder, where a `json.py` or a PYTHONPATH must not stand in for the hook's own code."""

START_WAIT: Final = 30
_POLL: Final = 0.05
_MAX_LOG: Final = 1_000_000


def is_listening(url: str) -> bool:
    try:
        connect(url).close()
    except NothingListens:
        return False
    return True


def start(home: Path, url: str) -> None:
    """Return once the port is open. When several hooks try at once, the one monitor that gets the port serves all."""
    log_file = home / LOG
    if not home.is_dir():
        raise Unanswered(f"no monitor runs at {url}, and {home} is gone; run `killcord hook install` again")
    # Appending lets rivals share the file.
    with log_file.open("wb" if log_file.exists() and log_file.stat().st_size > _MAX_LOG else "ab") as log:
        began = log.tell()
        monitor = subprocess.Popen(
            [*PYTHON, f"{__package__}.background", str(home), url],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home,
            start_new_session=True,
        )
    deadline = time.monotonic() + START_WAIT
    while time.monotonic() < deadline:
        has_ended = monitor.poll() is not None
        if is_listening(url):
            return
        if has_ended:
            why = " ".join(log_file.read_bytes()[began:].decode(errors="replace").split())[-600:]
            raise Unanswered(f"the monitor would not start: {why}")
        time.sleep(_POLL)
    raise Unanswered(f"the monitor did not start within {START_WAIT} s; see {log_file}")


def stop(home: Path) -> bool:
    """Returns whether a monitor of the hook's was running. One that a person started is left alone."""
    try:
        url = (home / RUNNING).read_text(encoding="utf-8")
    except FileNotFoundError:
        return False
    was_listening = is_listening(url)
    (home / RUNNING).unlink(missing_ok=True)
    deadline = time.monotonic() + 5
    while (lives_on := is_listening(url)) and time.monotonic() < deadline:
        time.sleep(_POLL)
    return was_listening and not lives_on
