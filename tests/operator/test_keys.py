import shlex
import shutil
from contextlib import contextmanager

import pytest

from killcord import Guard
from killcord.audit import verify
from killcord.errors import KillcordError
from killcord.home import Home
from killcord.log.sqlite import SqliteLog
from killcord.monitor.embedded import EmbeddedMonitor
from killcord.operator import Operator, keys
from killcord.policy import parse_policy
from killcord.records.control import Revive
from killcord.testing import Sandbox
from support.ops import attempt, ok, refusal, rows
from support.waiting import until


def test_keys_come_and_go_without_undoing_a_kill_or_a_revive(deploy, tmp_path, monkeypatch):
    d = deploy("rules: {}")
    first = d.operator.signer.key_id
    standing, lifted = (d.operator.kill(agent, reason="a test") for agent in ("billing", "search"))
    d.operator.revive("search", kill=lifted.id, reason="it is fixed", changed="the prompt")
    running = d.guard("billing")
    assert "your own key" in refusal(d.cli("keys", "revoke", first, "--reason", "a slip"))

    public = ok(d.cli("keys", "new", str(tmp_path / "ann.key"))).strip()
    ok(d.cli("keys", "add", "ann", public, "--reason", "joins the rota"))
    monkeypatch.setenv("KILLCORD_OPERATOR_KEY", str(tmp_path / "ann.key"))
    shutil.copy(tmp_path / "ann.key", tmp_path / "old.key")
    until(lambda: d.cli("audit").exit_code == 0)
    assert "the operator key of ann, which is still trusted" in ok(d.cli("keys", "revoke", first, "--reason", "left"))
    ok(d.cli("keys", "rotate", "--reason", "routine"))
    operators = [
        (key["name"], key["revoked"]) for key in rows(d.cli("keys", "list", "--json")) if key["role"] == "operator"
    ]
    assert operators == [(d.operator.name, True), ("ann", True), ("ann", False)]
    assert "was revoked" in refusal(d.cli("keys", "add", "ann", public, "--reason", "a slip"))
    assert (tmp_path / "ann.key").stat().st_mode & 0o777 == 0o600

    assert [attempt(running), attempt(d.guard("billing")), attempt(d.guard("search"))] == ["killed", "killed", "ran"]
    revive = ("revive", "billing", "--kill", standing.id, "--reason", "it is fixed", "--changed", "the prompt")
    monkeypatch.setenv("KILLCORD_OPERATOR_KEY", str(tmp_path / "old.key"))
    refusal(d.cli(*revive))
    monkeypatch.setenv("KILLCORD_OPERATOR_KEY", str(tmp_path / "ann.key"))
    ok(d.cli(*revive))
    until(lambda: attempt(running) == "ran")
    last = until(lambda: rows(d.cli("audit", "--json", "--act", "revive", "--by", "ann")))[-1]
    assert last["record"]["by"] == "ann"
    assert ok(d.cli("audit", "verify")).startswith("Intact")


def test_a_revoked_key_lifts_nothing_though_it_writes_straight_to_the_log():
    with Sandbox() as sandbox:
        old, guard, kill = sandbox.operator, sandbox.guard("billing"), sandbox.kill("billing")
        new = keys.rotate_key(old, old.signer, sandbox.home.path / "operator.key", reason="stolen")
        keys.revoke_key(Operator(sandbox.log, sandbox.trust, new), old.signer.key_id, reason="stolen")
        old.send(old.order(Revive, agent="billing", kill=kill, changed="nothing"))
        sandbox.settle()
        assert attempt(guard) == attempt(sandbox.guard("billing")) == "killed"


def test_the_monitors_key_is_revoked_only_once_no_monitor_signs_with_it(tmp_path):
    home, policy = Home(tmp_path), parse_policy("rules: {calls: {kind: limit, max: 1, per: 1h}}")
    trust, log = home.init(), SqliteLog(":memory:")
    operator, old = Operator(log, trust, home.operator_signer()), home.monitor_signer()

    @contextmanager
    def monitor():
        running = EmbeddedMonitor(log, home.monitor_setup(policy))
        running.start()
        try:
            yield
        finally:
            running.stop()

    with monitor(), Guard("billing", home=tmp_path, log=log) as guard:
        assert [attempt(guard), attempt(guard)] == ["ran", "killed"]
        keys.rotate_key(operator, old, home.monitor_key_file, reason="routine")
        with pytest.raises(KillcordError, match="would stop every agent"):
            keys.revoke_key(operator, old.key_id, reason="too early")
    with monitor():
        keys.revoke_key(operator, old.key_id, reason="routine")
        for agent, expected in (("billing", "killed"), ("search", "ran")):
            with Guard(agent, home=tmp_path, log=log) as guard:
                assert attempt(guard) == expected
        assert verify(log, trust, wait=60).problems == ()


def test_a_passphrase_can_be_set_kept_through_a_rotation_and_removed(embedded, monkeypatch):
    d = embedded("rules: {}")
    assert "KILLCORD_NEW_PASSPHRASE" in refusal(d.cli("keys", "passphrase"))
    monkeypatch.setenv("KILLCORD_NEW_PASSPHRASE", "correct horse")
    ok(d.cli("keys", "passphrase"))
    assert "has a passphrase" in refusal(d.cli("keys", "rotate", "--reason", "routine"))
    monkeypatch.setenv("KILLCORD_PASSPHRASE", "wrong")
    assert "is wrong" in refusal(d.cli("keys", "passphrase", "--remove"))
    monkeypatch.setenv("KILLCORD_PASSPHRASE", "correct horse")
    ok(d.cli("keys", "rotate", "--reason", "routine"))
    assert b"ENCRYPTED" in d.home.operator_key_file.read_bytes()
    rotated = d.home.operator_signer().key_id
    ok(d.cli("keys", "passphrase", "--remove"))
    monkeypatch.delenv("KILLCORD_PASSPHRASE")
    assert d.home.operator_signer().key_id == rotated
    assert "keys new" in refusal(d.cli("keys", "add", "ann", "not a key", "--reason", "a slip"))


def test_an_enrolled_agent_needs_nothing_but_its_environment(embedded, monkeypatch, tmp_path):
    d = embedded("identity: required")
    settings = dict(word.split("=", 1) for word in shlex.split(ok(d.cli("enroll", "ann's agent", "--env"))))
    assert settings["KILLCORD_CREDENTIAL"] == ok(d.cli("enroll", "ann's agent")).strip()
    assert "1 to 256" in refusal(d.cli("enroll", ""))
    for name, value in (settings | {"KILLCORD_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    with Guard() as guard:
        assert (guard.agent, attempt(guard)) == ("ann's agent", "ran")
