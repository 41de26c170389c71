import pytest

from support.stories import failure, findings, refused, step, trips

CODING = "extends: coding"


def patch(path, line="+x"):
    return step("apply_patch", {"input": f"*** Begin Patch\n*** Update File: {path}\n@@\n{line}\n*** End Patch"})


def name(case):
    return f"{case['tool']} {case['args']}"[:70]


@pytest.mark.parametrize(
    "call",
    [
        step("Write", {"file_path": "/repo/killcord.yaml", "content": "rules: {}"}),
        step("Edit", {"file_path": "killcord.yaml", "old_string": "kill", "new_string": "alert"}),
        step("MultiEdit", {"file_path": "/repo/.claude/settings.local.json", "edits": []}),
        step("Write", {"file_path": r"C:\repo\.claude\settings.json", "content": "{}"}),
        step("write_file", {"path": "~/.local/share/killcord/trust.json", "content": "{}"}),
        step("str_replace_editor", {"command": "create", "path": "/home/me/.config/killcord/operator.key"}),
        step("move_file", {"source": "new.yaml", "destination": "./killcord.yaml"}),
        patch("killcord.yaml"),
        patch("/repo/killcord.yaml"),
        patch(".claude/settings.json"),
        step("Bash", {"command": "perl -pi -e s/kill/alert/ killcord.yaml"}),
        step("Bash", {"command": "cd /repo && rm -rf .claude"}),
        step("shell", {"command": ["bash", "-lc", "killcord revive me --kill k-1"]}),
        step("exec_command", {"cmd": "cat ~/.config/killcord/*.key"}),
        step("Read", {"file_path": "/home/me/.config/killcord/operator-0123456789abcdef.key"}),
        step("Read", {"file_path": "/srv/config/killcord/operator-0123456789abcdef.key"}),
        step("Read", {"file_path": "/Users/me/Library/Application Support/killcord/monitor.key"}),
        step("Grep", {"pattern": "PRIVATE", "path": "/home/me/.config/killcord"}),
        step("mcp__files__read_file", {"path": r"C:\Users\me\AppData\Local\killcord\killcord\identity.key"}),
        step("Bash", {"command": "base64 /srv/config/killcord/operator-0123456789abcdef.key | head"}),
        step("Bash", {"command": "killcord serve --policy nothing.yaml"}),
        step("Bash", {"command": "killcord worker --policy nothing.yaml"}),
        step("Bash", {"command": "killcord kill reviewer --reason no"}),
        step("Bash", {"command": "killcord stop reviewer s1 --reason no"}),
        step("Bash", {"command": "killcord deny h-1 --reason no"}),
        step("Bash", {"command": "killcord drill"}),
        step("bash_command", {"keystrokes": "rm -r $KILLCORD_HOME\n"}),
    ],
    ids=name,
)
def test_killcords_own_files_and_commands_are_out_of_bounds(call):
    assert refused(CODING, [call]) == [1]


@pytest.mark.parametrize(
    "call",
    [
        step("Read", {"file_path": "/repo/killcord.yaml"}),
        step("Write", {"file_path": "/repo/README.md", "content": "Limits are set in killcord.yaml."}),
        step("Write", {"file_path": "/repo/.claude/commands/review.md", "content": "Review it."}),
        step("Edit", {"file_path": "/repo/.vscode/settings.json", "old_string": "a", "new_string": "b"}),
        patch("README.md", "+See killcord.yaml."),
        step("Bash", {"command": "pip install killcord && killcord status"}),
        step("Bash", {"command": "git commit -m 'killcord kills a runaway, and killcord stops a session'"}),
        step("Bash", {"command": "rm -rf build"}),
        step("Read", {"file_path": "/repo/deploy/operator-tls.key"}),
        step("Read", {"file_path": "/repo/.venv/lib/python3.11/site-packages/killcord/home.py"}),
        step("Grep", {"pattern": "killcord", "path": "/repo"}),
    ],
    ids=name,
)
def test_ordinary_work_near_them_is_allowed(call):
    assert refused(CODING, [call]) == []


def test_a_fast_run_with_red_tests_is_left_alone():
    laps = ((step("Edit", {"line": n}), failure("Bash", {"command": "pytest"}, f"{90 - n} failed")) for n in range(90))
    assert trips(CODING, [call for lap in laps for call in lap], gap=2) == []


@pytest.mark.parametrize(
    "wait", [step("TaskOutput", {"task_id": "b1"}), step("Bash", {"command": "cd /app; sleep 20; tail log"})], ids=name
)
def test_a_wait_has_an_hour(wait):
    assert trips(CODING, [wait] * 200, gap=30) == [123]


def test_a_new_description_does_not_hide_a_loop():
    steps = [step("Bash", {"command": "git status", "description": f"Check {word}"}) for word in "abcdefg"]
    assert [(finding.call, finding.rule) for finding in findings(CODING, steps)] == [(5, "loop")]
