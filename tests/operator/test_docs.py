"""The examples of the pages for operators, run as they are written."""

import re
import shlex
from pathlib import Path

import pytest

from support.docs import examples
from support.ops import ok
from support.waiting import until


@pytest.mark.parametrize("page", ["alerts.md", "operating.md"])
def test_the_commands_succeed(embedded, monkeypatch, tmp_path, page):
    d = embedded("default")
    monkeypatch.chdir(tmp_path)
    Path("killcord.yaml").write_text(examples("operating.md", "yaml")[0])
    for line in "".join(examples(page, "sh")).splitlines():
        command, _, output = re.sub(r"\$\(cat (.*?)\)", lambda it: Path(it[1]).read_text(), line).partition(" > ")
        printed = ok(d.cli(*shlex.split(command)[1:]))
        if output:
            Path(output).write_text(printed)


def test_the_subscriber_opens_one_ticket(embedded, capsys):
    d = embedded("rules: {}")
    kill = d.operator.kill("billing", reason="a test")
    until(d.findings)
    for _ in range(2):
        exec(examples("alerts.md", "python")[0], {})
    assert capsys.readouterr().out == f"open a ticket for billing {kill.id}\n"
