import sqlite3
from contextlib import closing

from support.ops import ok, refusal, rows
from support.waiting import until


def test_every_order_is_listed_once_and_the_trail_verifies(deploy):
    d = deploy("rules: {}")
    kill = d.operator.kill("bill*", glob=True, reason="a bad release\x1b[2J")
    d.operator.revive("bill*", kill=kill.id, reason="it is fixed", changed="rolled back")
    d.operator.kill("search", reason="too slow")
    assert "no agent" in refusal(d.cli("reset", "nobody", "--reason", "a slip"))
    until(lambda: len(rows(d.cli("audit", "--json", "--act", "kill", "--act", "revive"))) == 3)

    def acts(*options):
        return [row["act"] for row in rows(d.cli("audit", "--json", *options))]

    assert acts("--by", d.operator.name) == ["kill", "revive", "kill", "reset"]
    assert acts("--agent", "billing") == acts("--search", kill.id) == ["kill", "revive"]
    assert acts("--search", "ROLLED BACK") == ["revive"]
    assert acts("--until", "1h") == acts("--since", "2099-01-01") == []
    text = ok(d.cli("audit"))
    assert f"lifted {kill.id} (changed: rolled back): it is fixed" in text
    assert "REFUSED (there is no agent called nobody)" in text
    assert "\x1b" not in text
    assert ok(d.cli("audit", "verify")).startswith("Intact")


def test_a_row_deleted_from_the_database_fails_the_command(embedded):
    d = embedded("rules: {}")
    d.operator.kill("billing", reason="a test")
    until(lambda: rows(d.cli("audit", "--json", "--act", "kill")))
    with closing(sqlite3.connect(d.home.database)) as database, database:
        database.execute("DELETE FROM entries WHERE topic = 'audit' AND position = 1")
    result = d.cli("audit", "verify")
    assert (result.exit_code, result.stdout.splitlines()[1]) == (1, "partition 0: record 2 is missing from the end")
    assert "choose from kill" in refusal(d.cli("audit", "--act", "kil"))
