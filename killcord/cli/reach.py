"""Reaching the log for the commands that must work in an outage."""

from urllib.parse import urlsplit

from killcord.cli.terminal import complain
from killcord.connect import chosen_url
from killcord.home import Home
from killcord.log.protocol import Log, LogUnavailable, Topic
from killcord.log.sqlite import SqliteLog
from killcord.operator import Operator, connect_to_read


def reach_operator(url: str | None) -> Operator:
    operator = Operator.connect(url)
    try:
        operator.log.partitions()
    except LogUnavailable as error:
        operator.log = _database_instead(url, error)
    return operator


def reach_log(url: str | None, topic: Topic = Topic.ALERTS) -> Log:
    try:
        return connect_to_read(url, topic)
    except LogUnavailable as error:
        return _database_instead(url, error)


def _database_instead(url: str | None, error: LogUnavailable) -> Log:
    """With `killcord serve` down, an order written to its file is in force before any agent gets another lease."""
    address, database = urlsplit(chosen_url(url)), Home().database
    is_here = address.scheme == "http" and address.hostname in ("127.0.0.1", "localhost", "::1")
    if error.unauthorized or not is_here or not database.exists():
        raise error
    complain(f"the monitor at {address.netloc} does not answer, so this uses its database, {database}")
    return SqliteLog(database)
