import pytest

from killcord.errors import KillcordError
from killcord.operator.drill import drill
from killcord.testing import Sandbox
from support.ops import attempt, ok, rows


def test_a_drill_kills_and_revives_only_the_probe_and_pages_nobody(deploy):
    d = deploy("extends: default\nidentity: required")
    (result,) = rows(d.cli("drill", "--json"))
    assert 0 < result["stopped"] <= result["confirmed"]
    assert "The drill passed" in ok(d.cli("drill"))
    assert [row["agent"] for row in rows(d.cli("audit", "--json", "--act", "kill"))] == ["killcord-drill"] * 2
    assert rows(d.cli("alerts", "--json", "--severity", "warning")) == []


def test_a_drill_fails_if_the_guard_does_not_obey_and_still_revives():
    with Sandbox() as sandbox:
        with pytest.raises(KillcordError, match="did not reach the guard"):
            drill(sandbox.operator, sandbox.guard("deaf to that kill"), timeout=0.2)
        sandbox.settle()
        assert attempt(sandbox.guard("killcord-drill")) == "ran"


def test_a_drill_lifts_what_an_earlier_drill_left_but_no_other_kill():
    with Sandbox() as sandbox:
        probe = sandbox.guard("killcord-drill")
        sandbox.operator.kill("killcord-drill", reason="a drill")
        assert drill(sandbox.operator, probe).resumed > 0
        fleet = sandbox.operator.kill("*", glob=True, reason="a drill")
        with pytest.raises(KillcordError, match=fleet.id):
            drill(sandbox.operator, probe)
        sandbox.settle()
        assert attempt(probe) == "killed"
