"""Opening kafka-python's clients, and saying in one line why Kafka would not do something."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Final

from kafka import KafkaAdminClient, errors

from killcord.log.protocol import LogUnavailable
from killcord.streams.settings import KafkaSettings

TIMEOUT: Final = 15
"""Seconds that Kafka gets to answer."""

_CONNECT_TIMEOUT: Final = 3
# The default of 30 s would spend a whole lease after the broker was back.
_LONGEST_BACKOFF_MS: Final = 1000


def open_client(kind: Any, settings: KafkaSettings, **options: Any) -> Any:
    """A connected producer, consumer or admin client."""
    _knock(settings)
    waits = dict.fromkeys(("bootstrap_timeout_ms", "request_timeout_ms"), TIMEOUT * 1000)
    try:
        with explaining(settings, "connect", passing=errors.KafkaTimeoutError):
            return kind(**settings.client_options | waits | options, reconnect_backoff_max_ms=_LONGEST_BACKOFF_MS)
    except errors.KafkaTimeoutError:
        raise LogUnavailable(
            f"{settings.url} accepts connections and does not answer as Kafka; check the port, and whether it needs"
            " KILLCORD_KAFKA_CA_FILE, _TLS or _USERNAME"
        ) from None


@contextmanager
def administering(settings: KafkaSettings, what: str) -> Iterator[Any]:
    with closing(open_client(KafkaAdminClient, settings)) as admin, explaining(settings, what):
        yield admin


@contextmanager
def explaining(settings: KafkaSettings, what: str, passing: Any = ()) -> Iterator[None]:
    """`what` completes "cannot ...". Errors of the kind `passing` are left as they are."""
    try:
        yield
    except passing:
        raise
    except (errors.SaslAuthenticationFailedError, errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError):
        fix = "check KILLCORD_KAFKA_USERNAME, _PASSWORD and _MECHANISM"
        raise LogUnavailable(f"{settings.url} refused the login; {fix}", unauthorized=True) from None
    except errors.AuthorizationError:
        raise not_allowed(settings, what) from None
    except errors.UnknownTopicOrPartitionError:
        raise no_topics(settings) from None
    except errors.KafkaError as error:
        raise LogUnavailable(f"cannot {what} on {settings.url} ({str(error)[:200]}); check its brokers") from None


def not_allowed(settings: KafkaSettings, what: str) -> LogUnavailable:
    user = settings.security.get("sasl_plain_username", "this client")
    message = f"{settings.url} does not allow {user} to {what}; see what each role needs with: killcord acls"
    return LogUnavailable(message, unauthorized=True)


def no_topics(settings: KafkaSettings) -> LogUnavailable:
    return LogUnavailable(f"{settings.url} lacks killcord's topics; make them with: killcord topics --create")


def _knock(settings: KafkaSettings) -> None:
    """kafka-python tries a closed port until its time is up, and then does not say what was wrong."""
    for server in settings.servers:
        host, _, port = server.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT).close()
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or error
        else:
            return
    raise LogUnavailable(
        f"cannot reach Kafka at {settings.url} ({why}); check KILLCORD_URL, or start one with `killcord kafka`"
    )
