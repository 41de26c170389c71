"""`killcord test`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from killcord.cli.options import AsJson
from killcord.cli.terminal import say

if TYPE_CHECKING:
    from killcord.lab.policy_tests import SuiteResult

_MAX_PROBLEMS: Final = 10

Paths = Annotated[
    list[Path] | None,
    typer.Argument(metavar="FILE", help="Test files, or folders with *.test.yaml. Without any: this folder."),
]
# KILLCORD_POLICY is not read: a test's result must not depend on the shell that it runs in.
Instead = Annotated[str | None, typer.Option("--policy", help="Test this policy, not the one that each file names.")]


def run_tests(paths: Paths = None, policy: Instead = None, as_json: AsJson = False) -> None:
    """Check that a policy makes the findings that you expect, and no others. It needs no monitor and no key.

    \b
    A test file:
      policy: killcord.yaml
      tests:
        - name: the fifth identical search is blocked
          calls: [{tool: search, args: {q: invoice}, result: no match, times: 5}]
          expect: [{rule: loop, call: 5, response: open}]

    \b
    Examples:
      killcord test
      killcord test killcord.test.yaml --policy tuned.yaml
    """
    from killcord.lab import policy_tests

    suites = policy_tests.run_tests(*paths or (), policy=policy)
    cases = [case for suite in suites for case in suite.cases]
    failed = sum(not case.passed for case in cases)
    if as_json:
        for case in cases:
            findings = [finding.model_dump(mode="json") for finding in case.findings]
            print(json.dumps(vars(case) | {"passed": case.passed, "findings": findings}))
    else:
        for suite in suites:
            _show(suite)
        say(f"{len(cases) - failed} passed, {failed} failed")
    if failed:
        raise typer.Exit(1)


def _show(suite: "SuiteResult") -> None:
    say(suite.file)
    for case in suite.cases:
        say(f"  ok    {case.name}" if case.passed else f"  FAIL  {case.name} ({case.where})")
        for problem in case.problems[:_MAX_PROBLEMS]:
            say(f"          {problem}")
        if (more := len(case.problems) - _MAX_PROBLEMS) > 0:
            say(f"          and {more:,} more; --json lists them all")
    if suite.untested:
        say(f"  No test expects a finding of: {', '.join(suite.untested)}")
