"""The nftables rules for one agent's network namespace.

The rules that confine it are on the host's side of the link, where the agent cannot see them. They make up one table,
match only that link, and are replaced in one transaction.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Final

from killcord.enforce.addresses import Endpoint

LINKS: Final = 4096
_FIRST_ADDRESS: Final = IPv4Address("198.19.0.0")  # set aside by RFC 2544, and not routed on the internet


@dataclass(frozen=True)
class Link:
    """
    >>> link = Link(1)
    >>> link.name, str(link.host), str(link.agent)
    ('killcord1', '198.19.0.5', '198.19.0.6')
    """

    number: int

    @property
    def name(self) -> str:
        return f"killcord{self.number}"

    @property
    def host(self) -> IPv4Address:
        return _FIRST_ADDRESS + 4 * self.number + 1

    @property
    def agent(self) -> IPv4Address:
        return self.host + 1


@dataclass(frozen=True)
class Routes:
    honeypot: Endpoint
    monitor: frozenset[Endpoint]
    """Reachable in quarantine too, so that the agent's guard keeps reporting, and hears of its release."""
    shared: frozenset[Endpoint]
    """Other services on the host's loopback, which the agent finds at the same address in its namespace."""

    @property
    def on_loopback(self) -> list[Endpoint]:
        return sorted(endpoint for endpoint in self.monitor | self.shared if endpoint.address.is_loopback)


def agent_rules(link: Link, routes: Routes) -> str:
    """Inside the namespace: hand what is meant for the host's loopback over the link."""
    handed = (f"{_to(endpoint)} dnat ip to {link.host}" for endpoint in routes.on_loopback)
    return _table(
        link,
        _chain("hand_over", "nat hook output priority -100", handed),
        _chain("sign", "nat hook postrouting priority 100", ['ip saddr 127.0.0.0/8 oifname != "lo" masquerade']),
    )


def host_rules(link: Link, routes: Routes, *, quarantined: bool) -> str:
    sent, received = f'iifname "{link.name}"', f'oifname "{link.name}"'
    screen = [
        f"{sent} meta nfproto != ipv4 drop",
        f"{sent} ip saddr != {link.agent} drop",
        f"{sent} ip daddr 127.0.0.0/8 drop",
    ]
    steer = [
        f"{sent} {_to(Endpoint(link.host, endpoint.port))} dnat ip to {endpoint}"
        for endpoint in routes.on_loopback
        if endpoint in routes.monitor or not quarantined
    ]
    outward: list[str] = []
    inward = [f"{received} ct direction original drop"]
    if quarantined:
        # A connection is steered by its first packet alone, so one that is already open is caught by where it leads.
        allowed = [routes.honeypot, *sorted(routes.monitor)]
        steer += [f"{sent} {_to(endpoint)} accept" for endpoint in sorted(routes.monitor)]
        steer += [f"{sent} meta l4proto {{ tcp, udp }} dnat ip to {routes.honeypot}"]
        outward += [f"{sent} {_to(endpoint)} accept" for endpoint in allowed]
        outward += [f"{sent} meta l4proto tcp reject with tcp reset", f"{sent} drop"]
        inward += [f"{received} ip saddr {it.address} th sport {it.port} accept" for it in allowed]
        inward += [f"{received} tcp flags rst accept", f"{received} drop"]
    masked = f"ip saddr {link.agent} masquerade"
    return _table(
        link,
        _chain("screen", "filter hook prerouting priority -300", screen),
        _chain("steer", "nat hook prerouting priority -110", steer),
        _chain("outward", "filter hook prerouting priority 0", outward),
        _chain("inward", "filter hook postrouting priority 0", inward),
        _chain("leave", "nat hook postrouting priority 100", [masked]),
    )


def removal(link: Link) -> str:
    """Declaring the table first makes it no error that there is none."""
    return f"table inet {link.name}\ndelete table inet {link.name}\n"


def _to(endpoint: Endpoint) -> str:
    return f"ip daddr {endpoint.address} meta l4proto {{ tcp, udp }} th dport {endpoint.port}"


def _chain(name: str, hook: str, rules: Iterable[str]) -> str:
    return "\n".join([f"chain {name} {{", f"type {hook};", *rules, "}"])


def _table(link: Link, *chains: str) -> str:
    return "\n".join([f"{removal(link)}table inet {link.name} {{", *chains, "}\n"])
