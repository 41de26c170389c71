import shlex
import subprocess
import sys

import pytest
from console.hands import ask, button, card, confirm, expect, in_background, read, visit

from killcord.actions import ByHand, Found, Irreversible, NeedsReview, Runner, action
from support import needs, postgres
from support.ops import ok


@pytest.fixture(autouse=True)
def _extra():
    needs.module("sqlalchemy")


def test_what_cannot_be_undone_is_approved_only_with_its_target_retyped(embedded, serve, page):
    d, tables = embedded("rules: {}"), {"orders"}

    @action(verify=lambda step, table: Found.NOTHING if table in tables else Found.RIGHT, undo=Irreversible("table"))
    def drop(step, table):
        tables.remove(table)

    link = serve(d)
    visit(page, link, "actions")
    expect(page.locator("main")).to_contain_text("There is no ledger at")
    runner = d.stack.enter_context(Runner(d.guard("janitor")))
    dropping = in_background(runner.run, drop, {"table": "orders"}, key="k")
    expect(page.get_by_role("row").filter(has_text="drop")).to_contain_text("it cannot be undoneProposed")

    page.keyboard.press("1")
    button(page, "Review").click()
    target = page.get_by_label("To approve, type orders")
    target.fill("order")
    expect(button(page, "Approve once")).to_be_disabled()
    (hold,) = d.view("janitor").holds
    answer = {"agent": "janitor", "hold": hold.id, "digest": hold.digest, "target": "orders"}
    assert "not retyped exactly" in ask(link, "/api/approve", {**answer, "target": "order"}).text
    assert "not the one that was shown" in ask(link, "/api/approve", {**answer, "digest": "another"}).text
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.url))
    target.fill("orders")
    target.press("Enter")
    with page.expect_response(lambda response: "api/pulse" in response.url):
        pass
    assert (sent, tables) == ([], {"orders"})
    confirm(page, "Approve once")
    dropping.result(60)
    assert not tables


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_an_action_in_doubt_is_shown_and_resolved(embedded, serve, page, tmp_path, database):
    ledger = str(tmp_path / "ledger.db") if database == "sqlite" else postgres.fresh_url()
    d = embedded("rules: {}")

    @action(verify=lambda step, account: Found.UNKNOWN, undo=ByHand("ring the bank"))
    def pay(step, account):
        return "<b>sent</b>"

    runner = d.stack.enter_context(Runner(d.guard("it's billing"), ledger))
    with pytest.raises(NeedsReview):
        runner.run(pay, {"account": 12345678901234567891}, key="k")
    page.goto(serve(d, ledger=ledger))
    card(page, "needs review").get_by_role("link", name="Open").click()
    expect(page.get_by_role("region", name="Intent")).to_contain_text("12345678901234567891")
    expect(page.get_by_role("region", name="Result")).to_contain_text("<b>sent</b>")
    expect(page.get_by_role("region", name="History")).to_contain_text("In flight")
    button(page, "Resolve").click()
    page.get_by_label("It happened, and it stands").check()
    confirm(page, "Resolve", reason="it is on the statement")
    expect(page.locator(".title")).to_contain_text("Committed")
    assert "it is on the statement" in ok(d.cli("audit"))

    d.operator.kill("it's billing", reason="a test")
    page.get_by_role("heading", level=1).get_by_role("link").click()
    command = page.locator("code", has_text="killcord actions rollback").text_content()
    assert "1 standing" in ok(d.cli(*shlex.split(command)[1:], "--ledger", ledger))


def test_the_console_works_without_sqlalchemy(embedded, serve, monkeypatch):
    d = embedded("rules: {}")
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    link = serve(d)
    assert read(link, "actions")["rows"] == []
    (d.home.path / "ledger.db").touch()
    assert "pip install 'killcord[actions]'" in ask(link, "/api/actions").text
    assert ask(link, "/api/kill", {"agent": "billing", "reason": "a test"}).status == 200
    loaded = "import sys, killcord.console; sys.exit('sqlalchemy' in sys.modules)"
    subprocess.run([sys.executable, "-c", loaded], check=True)
