"""Shorthand for tests of the operator's commands."""

import json

from killcord import Killed, Refused
from support.waiting import until


def ok(result):
    assert result.exit_code == 0, result.stderr
    return result.stdout


def refusal(result):
    assert result.exit_code == 1, result.stdout
    return result.stderr


def rows(result):
    return [json.loads(line) for line in ok(result).splitlines()]


def attempt(guard, tool="search", args=None, **options):
    """ "ran", "killed", or the rule that refused the call."""
    try:
        with guard.call(tool, args, **options) as call:
            call.result = "no match"
    except Killed:
        return "killed"
    except Refused as refused:
        return refused.rule
    return "ran"


def decision(deployment, response):
    """The id of the first kill, breaker or hold of this kind, once there is one."""
    return until(lambda: next((it.decision for it in deployment.findings() if it.response == response), None), response)
