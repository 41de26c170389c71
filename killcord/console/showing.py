"""Values on their way to the page."""

import json

from killcord.records.payloads import shorten


def as_text(value: object, *, within: int | None = None) -> str:
    """JSON is written here, since a browser that parsed it would round a long account number.

    >>> as_text({"account": 12345678901234567891}, within=80)
    '{"account": 12345678901234567891}'
    """
    if within is None:
        return json.dumps(value, indent=2, ensure_ascii=False)
    return shorten(json.dumps(value, ensure_ascii=False), within)
