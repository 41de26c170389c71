"""The ledger's tables, and the migrations that bring an older ledger up to date."""

import json
from collections.abc import Callable
from typing import Any, Final

import sqlalchemy as sa

from killcord.actions.errors import LedgerError

_MIGRATION_LOCK: Final = 0x6B696C6C


class JsonText(sa.TypeDecorator[Any]):
    """JSON as plain text. SQLite's own JSON columns would turn 1.0 into 1, and round a long integer."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        return json.dumps(value)

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


METADATA: Final = sa.MetaData()

VERSIONS: Final = sa.Table(
    "killcord_ledger_versions", METADATA, sa.Column("version", sa.Integer, primary_key=True, autoincrement=False)
)

# What an agent or a target wrote is JSON even where it is text, since PostgreSQL's text cannot hold every character.
ACTIONS: Final = sa.Table(
    "killcord_actions",
    METADATA,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("key", JsonText, nullable=False),
    sa.Column("agent", sa.Text, nullable=False),
    sa.Column("session", JsonText),
    sa.Column("action", sa.Text, nullable=False),
    sa.Column("args", JsonText, nullable=False),
    sa.Column("undo", sa.Text, nullable=False),
    sa.Column("parent", sa.Text, index=True),
    sa.Column("compensates", sa.Boolean, nullable=False),
    sa.Column("state", sa.Text, nullable=False, index=True),
    sa.Column("note", JsonText, nullable=False),
    sa.Column("created", sa.Double, nullable=False, index=True),
    sa.Column("updated", sa.Double, nullable=False),
    sa.Column("acted", sa.Double),
    sa.Column("fence", sa.Integer, nullable=False),
    sa.Column("lease_until", sa.Double),
    sa.Column("approved_until", sa.Double),
    sa.Column("doubted", sa.Boolean, nullable=False, default=False),
    sa.Column("wrong", sa.Boolean, nullable=False, default=False),
    sa.Column("paused_in", sa.Text),
    sa.Column("value", JsonText),
    sa.Column("etag", JsonText),
    sa.Column("draft", JsonText),
    sa.Column("result", JsonText),
    sa.Index("ix_killcord_actions_agent", "agent", "created"),
)

HISTORY: Final = sa.Table(
    "killcord_action_history",
    METADATA,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("action", sa.Text, sa.ForeignKey(ACTIONS.c.id), nullable=False, index=True),
    sa.Column("ts", sa.Double, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("fence", sa.Integer, nullable=False),
    sa.Column("by", sa.Text, nullable=False),
    sa.Column("note", JsonText, nullable=False),
)

MIGRATIONS: Final[dict[int, Callable[[sa.Connection], object]]] = {}
"""By the version that each leads to, from 2. A new ledger is made from the tables above and needs none."""


def latest_version() -> int:
    return max(MIGRATIONS, default=1)


def stored_version(connection: sa.Connection) -> int:
    """0 for a database with no ledger in it."""
    if not sa.inspect(connection).has_table(VERSIONS.name):
        return 0
    version = connection.scalar(sa.select(sa.func.max(VERSIONS.c.version))) or 0
    if version > latest_version():
        raise LedgerError(f"the ledger has version {version}, and this killcord knows {latest_version()}; upgrade it")
    return version


def migrate(connection: sa.Connection) -> None:
    """All or nothing, and one process at a time."""
    if stored_version(connection) == latest_version():
        return
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    version = stored_version(connection)
    if version == 0:
        METADATA.create_all(connection)
    else:
        for number in range(version + 1, latest_version() + 1):
            MIGRATIONS[number](connection)
    if version < latest_version():
        connection.execute(VERSIONS.insert().values(version=latest_version()))
