"""Webhooks, signed as the Standard Webhooks specification says, so that its libraries can check them."""

import base64
import hmac
import json
from collections.abc import Sequence
from typing import Final

from killcord.alerts.delivery import Post
from killcord.alerts.filters import gravest, severity_of
from killcord.alerts.receiver import Receiver
from killcord.alerts.wording import summary
from killcord.errors import KillcordError
from killcord.records.findings import Alert, Finding
from killcord.records.payloads import digest_of
from killcord.records.times import format_time

_SHORTEST_KEY: Final = 24


class Webhook(Receiver):
    kind = "webhook"
    capacity = 1000

    def __init__(self, url: str, secrets: str) -> None:
        """`secrets` holds one, or during a rotation several with spaces between. Each signs every message."""
        super().__init__(url)
        try:
            self._keys = [base64.b64decode(it.removeprefix("whsec_"), validate=True) for it in secrets.split()]
        except ValueError:
            self._keys = []
        if min(map(len, self._keys), default=0) < _SHORTEST_KEY:
            raise KillcordError(
                f"a webhook needs a secret of {_SHORTEST_KEY} bytes or more, in base64;"
                " set KILLCORD_WEBHOOK_SECRET=whsec_$(openssl rand -base64 32) here and at the receiver"
            )

    def compose(self, alerts: Sequence[Alert], now: float) -> Post:
        data = {
            "v": 1,
            "status": "firing" if any(isinstance(alert, Finding) for alert in alerts) else "resolved",
            "severity": gravest(alerts),
            "summary": summary(alerts),
            "alerts": [
                it.model_dump(mode="json", exclude={"evidence"}) | {"severity": severity_of(it)} for it in alerts
            ],
        }
        happened = format_time(alerts[-1].ts or now)
        body = json.dumps({"type": "killcord.alerts", "timestamp": happened, "data": data}).encode()
        message_id, sent = f"msg_{digest_of([alert.id for alert in alerts])}", str(int(now))
        digests = [hmac.digest(key, f"{message_id}.{sent}.".encode() + body, "sha256") for key in self._keys]
        signatures = " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)
        return Post(body, {"webhook-id": message_id, "webhook-timestamp": sent, "webhook-signature": signatures})
