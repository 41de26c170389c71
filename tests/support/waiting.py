"""Waiting for a condition, never for a length of time."""

import socket
import time


def until(condition, what="", timeout=90):
    """The condition's first true value. The timeout is only there to end a test that has failed."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
