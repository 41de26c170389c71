import pytest

from support.deployment import run_cli


def test_enforce_ends_an_agent_and_its_kill_shows_as_enforced(deploy, tmp_path, monkeypatch):
    deployment = deploy()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "commands.yaml").write_text("running: cat running\nstop: printf '' > running\nstart: exit 1")
    (tmp_path / "running").write_text("billing\n")
    kill = deployment.operator.kill("billing", reason="runaway")
    options = ("enforce", "--commands", "commands.yaml", "--once")

    assert run_cli(*options, "--dry-run").stdout == "billing: would run the stop command\n"
    assert run_cli(*options).stdout == f"billing: run the stop command\nbilling: ended ({kill.id})\n"
    assert deployment.view("billing").kills[0].enforced == "ended"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("enforce", "either --kubernetes or --commands"),
        ("enforce --commands absent.yaml", "cannot read absent.yaml"),
        ("enforce --commands c.yaml --namespace agents", "are for --kubernetes"),
        ("run --agent a --honeypot 127.0.0.1:7419 -- true", "--honeypot needs --user"),
        ("run --agent a --share-port 80 -- true", "for use with --honeypot"),
        ("run --agent a --user no-such-user -- true", "there is no user no-such-user"),
    ],
)
def test_a_mistake_gets_one_line(prepare, line, message):
    prepare()
    result = run_cli(*line.split())
    assert (result.exit_code, message in result.stderr, result.stderr.count("\n")) == (1, True, 1)
