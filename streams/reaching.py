"""Choosing the broker that a new client asks about the others.

A machine that is lost refuses no connection: it is silent. Both client libraries would pick it as often as any other,
and then wait out their whole timeout.
"""

import dataclasses
import socket
import ssl
import struct
import threading
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Final

from killcord.log.protocol import LogUnavailable
from killcord.streams.settings import KafkaSettings

CONNECT_TIMEOUT: Final = 3

# ApiVersions, version 0, which a broker answers before any login.
_GREETING: Final = struct.pack(">ihhih", 10, 18, 0, 1, -1)


def answering(settings: KafkaSettings) -> KafkaSettings:
    """With only the broker that answers first. If some listen and none answers, the client is left to say why."""
    results: SimpleQueue[tuple[str, bool | Exception]] = SimpleQueue()

    def knock(server: str) -> None:
        try:
            results.put((server, _answers(server, settings)))
        except (OSError, UnicodeError) as error:
            results.put((server, error))

    for server in settings.servers:
        threading.Thread(target=knock, args=[server], name="killcord-knock", daemon=True).start()
    errors = []
    for _ in settings.servers:
        server, result = results.get()
        if result is True:
            return dataclasses.replace(settings, servers=(server,))
        if isinstance(result, Exception):
            errors.append(result)
    if len(errors) < len(settings.servers):
        return settings
    why = getattr(errors[0], "strerror", None) or errors[0]
    raise LogUnavailable(
        f"cannot reach Kafka at {settings.url} ({why}); check KILLCORD_URL, or start one with `killcord kafka`"
    )


def _answers(server: str, settings: KafkaSettings) -> bool:
    """Raises if nothing listens."""
    host, _, port = server.rpartition(":")
    context: ssl.SSLContext | None = settings.security.get("ssl_context")
    with ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT))
        if len(settings.servers) == 1:
            return False  # there is nothing to choose from
        try:
            if context:
                connection = stack.enter_context(context.wrap_socket(connection, server_hostname=host.strip("[]")))
            connection.sendall(_GREETING)
            return bool(connection.recv(1 << 16))
        except OSError:
            return False
