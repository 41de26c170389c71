"""The ledger of actions, where there is one. It is looked for until it is found, as an agent may make it later."""

import threading
from typing import TYPE_CHECKING, Any, Final

from killcord.actions import State, open_ledger
from killcord.actions.errors import NoLedger
from killcord.actions.record import ActionRecord
from killcord.console.showing import as_text

if TYPE_CHECKING:
    from killcord.actions.ledger import Ledger

_IN_A_ROW: Final = 200
_IN_FULL: Final = {"args": "Intent", "value": "Value read", "draft": "Draft", "result": "Result"}
_PLAIN: Final = {"id", "key", "agent", "session", "action", "state", "note", "undo", "parent", "created", "etag"}


class LedgerView:
    def __init__(self, address: str | None) -> None:
        self._address = address
        self._ledger: Ledger | None = None
        self._opening = threading.Lock()

    def opened(self) -> "Ledger":
        with self._opening:
            self._ledger = self._ledger or open_ledger(self._address, create=False)
            return self._ledger

    def latest(self, *, agent: str | None, state: State | None, limit: int) -> dict[str, Any]:
        try:
            records = self.opened().latest(agent=agent, state=state, limit=limit + 1)
        except NoLedger as absent:
            return {"rows": [], "more": False, "absent": str(absent)}
        return {"rows": [_row(record) for record in records[:limit]], "more": len(records) > limit}

    def one(self, action_id: str) -> dict[str, Any]:
        ledger = self.opened()
        record = ledger.get(action_id)
        values = {label: getattr(record, name) for name, label in _IN_FULL.items()}
        return {
            **_row(record),
            "values": [[label, as_text(value)] for label, value in values.items() if value is not None],
            "history": [line.model_dump() for line in ledger.history(record)],
            "children": [_row(child) for child in ledger.children(record)],
        }

    def close(self) -> None:
        if self._ledger:
            self._ledger.close()


def _row(record: ActionRecord) -> dict[str, Any]:
    return {**record.model_dump(include=_PLAIN), "args": as_text(record.args, within=_IN_A_ROW)}
