import pytest

from killcord import Killed, Refused
from killcord.guard.privacy import Veil
from killcord.log.protocol import Topic
from killcord.policy.model import Privacy
from killcord.testing import Sandbox

SECRET = "Zx81mQpL0aT7vNc4RkYw"
POLICY = """
privacy: {args: [ssn], secrets: true}
rules:
  loop: {kind: repeat}
  famous: {kind: deny, args: {ssn: "078-*"}, then: kill}
"""


def everything(sandbox):
    sandbox.settle()
    return b"".join(entry.value for topic in Topic for entry in sandbox.log.read(topic)).decode()


@pytest.mark.parametrize(
    "value",
    [
        f"curl -H 'Authorization: Bearer {SECRET}'",
        f"export GITHUB_TOKEN={SECRET}",
        f"postgres://app:{SECRET}@db/shop",
        f'{{"api_key": "two {SECRET}"}}',
        f"ghp_{SECRET}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
        {"login": {"Password": [SECRET]}},
        {f"sk-{SECRET}": "as a key"},
    ],
)
def test_secret_looking_values_are_hidden(value):
    hidden = str(Veil(Privacy(secrets=True), b"key").over(value))
    assert SECRET not in hidden
    assert "[hidden " in hidden


def test_ordinary_text_is_left_alone():
    value = {"max_tokens": 50, "text": "the secret of a good token is at https://example.com:8080/a", "task": "ask-me"}
    assert Veil(Privacy(secrets=True), b"key").over(value) == value


def test_nothing_private_reaches_any_topic_and_the_rules_still_work():
    with Sandbox(POLICY) as sandbox:
        guard = sandbox.guard("a")
        guard.message("user", f"my password: {SECRET}")
        for number in range(10):
            with guard.call("lookup", {"ssn": f"219-09-999{number}"}) as call:
                call.result = {"ssn": "219-09-9990", "note": f"token={SECRET}"}
        assert sandbox.findings() == [], "different hidden values are no loop"

        def loop():
            for _ in range(5):
                guard.call("lookup", {"ssn": "219-09-9000"}).begin().end()

        with pytest.raises(Refused):
            loop()
        sandbox.settle()
        with pytest.raises(Refused, match="blocked for"):
            guard.call("lookup", {"ssn": "219-09-9000"}).begin()
        with pytest.raises(Killed):
            guard.call("lookup", {"ssn": "078-05-1120"}).begin()
        assert [it.rule for it in sandbox.findings()] == ["loop", "famous"]
        assert not any(text in everything(sandbox) for text in (SECRET, "219-09", "078-05"))
