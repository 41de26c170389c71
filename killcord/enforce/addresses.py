"""Where the monitor and the honeypot are, in the numbers that a firewall needs."""

import socket
from ipaddress import IPv4Address
from typing import NamedTuple
from urllib.parse import urlsplit

from killcord.errors import KillcordError


class Endpoint(NamedTuple):
    address: IPv4Address
    port: int

    def __str__(self) -> str:
        return f"{self.address}:{self.port}"


def split_address(text: str, default_port: int) -> tuple[str, int]:
    """
    >>> split_address("honeypot:7419", 80), split_address("honeypot", 80)
    (('honeypot', 7419), ('honeypot', 80))
    """
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and not parts.path and not parts.hostname.isdecimal():
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise KillcordError(f"{text} is not an address; write HOST:PORT, such as 127.0.0.1:{default_port}")


def monitor_addresses(url: str) -> list[tuple[str, int]]:
    """
    >>> monitor_addresses("kafka://one,two:9093/staging"), monitor_addresses("https://gateway/killcord")
    ([('one', 9092), ('two', 9093)], [('gateway', 443)])
    """
    scheme, _, rest = url.partition("://")
    port = {"http": 80, "https": 443, "kafka": 9092}.get(scheme)
    return [split_address(server.strip(), port) for server in rest.partition("/")[0].split(",")] if port else []


def resolve(host: str, port: int) -> list[Endpoint]:
    try:
        found = socket.getaddrinfo(host, port, socket.AF_INET, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise KillcordError(f"{host} has no IPv4 address ({error}), and a quarantine needs one") from None
    return [Endpoint(IPv4Address(address[0]), port) for *_, address in found]
