"""A network namespace for one agent, joined to the host by a link whose traffic can be sent to the honeypot."""

import http.client
import os
import re
import secrets
import socket
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Final

from killcord.enforce import firewall, linux
from killcord.enforce.addresses import Endpoint, monitor_addresses, resolve, split_address
from killcord.enforce.firewall import Link, Routes
from killcord.enforce.honeypot import DEFAULT_PORT, PROBE_HEADER
from killcord.errors import KillcordError

_TIMEOUT: Final = 10
_PROBED_PORT: Final = 9
_SETTINGS: Final = Path("/proc/sys/net/ipv4")
_LOCAL_RESOLVER: Final = re.compile(r"^nameserver\s+(127[\d.]+)", re.MULTILINE)


def plan_routes(honeypot: str, url: str, shared_ports: Iterable[int] = ()) -> Routes:
    shared = {Endpoint(IPv4Address("127.0.0.1"), port) for port in shared_ports}
    with suppress(FileNotFoundError):
        # Such as systemd-resolved.
        resolvers = _LOCAL_RESOLVER.findall(Path("/etc/resolv.conf").read_text())
        shared |= {Endpoint(IPv4Address(address), 53) for address in resolvers[:1]}
    monitor = frozenset(endpoint for address in monitor_addresses(url) for endpoint in resolve(*address))
    return Routes(resolve(*split_address(honeypot, DEFAULT_PORT))[0], monitor, frozenset(shared))


class Network:
    def __init__(self, namespace: int, link: Link, routes: Routes) -> None:
        self.namespace, self.link, self.routes = namespace, link, routes

    def quarantine(self) -> None:
        """Returns once a request from inside, addressed elsewhere, has been answered by the honeypot."""
        self._switch(quarantined=True)
        linux.in_namespace(self.namespace, lambda: self._probe(Endpoint(self.link.host, _PROBED_PORT)))

    def release(self) -> None:
        self._switch(quarantined=False)

    def set_up(self) -> None:
        self._probe(self.routes.honeypot)
        _run("nft", "-f", "-", script=firewall.host_rules(self.link, self.routes, quarantined=False))
        self._bring_up(self.link.name, self.link.host)
        linux.in_namespace(self.namespace, self._set_up_inside)

    def _set_up_inside(self) -> None:
        self._bring_up("eth0", self.link.agent)
        _run("ip", "-batch", "-", script=f"link set lo up\nroute add default via {self.link.host}\n")
        _run("nft", "-f", "-", script=firewall.agent_rules(self.link, self.routes))

    def _bring_up(self, interface: str, address: IPv4Address) -> None:
        # Lets rewritten packets pass between this link and loopback. The firewall drops any that was not rewritten.
        (_SETTINGS / "conf" / interface / "route_localnet").write_text("1")
        _run("ip", "-batch", "-", script=f"address add {address}/30 dev {interface}\nlink set {interface} up\n")

    def _switch(self, *, quarantined: bool) -> None:
        _run("nft", "-f", "-", script=firewall.host_rules(self.link, self.routes, quarantined=quarantined))
        # Once closed, a pooled connection is replaced before its next use, and no reader waits for ever. Not every
        # kernel can close them, and the firewall has cut them anyway.
        with suppress(KillcordError):
            linux.in_namespace(self.namespace, lambda: _run("ss", "--kill", "--tcp", "--numeric", self._over_link()))

    def _over_link(self) -> str:
        """A filter for `ss`: the connections that cross the link, other than to the monitor."""
        leaving = f"not dst 127.0.0.0/8 and not dst [::1] and not dst {self.link.agent}"
        ours = " or ".join([f"( {leaving} )", *(f"dst {endpoint}" for endpoint in self.routes.shared)])
        spared = "".join(f" and not dst {endpoint}" for endpoint in self.routes.monitor)
        return f"( {ours} ){spared}"

    def _probe(self, endpoint: Endpoint) -> None:
        nonce = secrets.token_hex(8)
        try:
            with closing(http.client.HTTPConnection(str(endpoint.address), endpoint.port, timeout=_TIMEOUT)) as probe:
                probe.request("GET", "/", headers={PROBE_HEADER: nonce})
                if probe.getresponse().getheader(PROBE_HEADER) == nonce:
                    return
            why = "something else answered"
        except (OSError, http.client.HTTPException) as error:
            why = str(getattr(error, "strerror", None) or type(error).__name__)
        raise KillcordError(f"no honeypot answers at {self.routes.honeypot} ({why}); start `killcord honeypot`")


@contextmanager
def private_network(routes: Routes) -> Iterator[Network]:
    if (_SETTINGS / "ip_forward").read_text().strip() != "1":
        raise KillcordError("the agent's traffic must pass through this host; run: sysctl net.ipv4.ip_forward=1")
    try:
        namespace = linux.new_network_namespace()
    except OSError as error:
        raise KillcordError(f"cannot make a network namespace ({error.strerror}); --honeypot needs root") from None
    with ExitStack() as undo:
        undo.callback(os.close, namespace)
        link = _claim_link(namespace)
        # In reverse: the link goes down, loses its rules, and only then frees its name for another supervisor.
        undo.callback(_run, "ip", "link", "delete", link.name)
        undo.callback(_run, "nft", "-f", "-", script=firewall.removal(link))
        undo.callback(_run, "ip", "link", "set", link.name, "down")
        network = Network(namespace, link, routes)
        network.set_up()
        yield network


def _claim_link(namespace: int) -> Link:
    """The kernel gives a name to only one of the supervisors that race for it."""
    peer = ("peer", "name", "eth0", "netns", f"/proc/{os.getpid()}/fd/{namespace}")
    taken = {name for _, name in socket.if_nameindex()}
    for link in (link for link in map(Link, range(firewall.LINKS)) if link.name not in taken):
        try:
            _run("ip", "link", "add", "name", link.name, "type", "veth", *peer)
        except KillcordError as error:
            if "File exists" not in str(error):
                raise
        else:
            return link
    raise KillcordError(f"this host already has {firewall.LINKS} supervised networks")


def _run(*command: str, script: str = "") -> None:
    environment = {"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin", "LC_ALL": "C"}
    try:
        subprocess.run(
            command, input=script, env=environment, capture_output=True, text=True, timeout=_TIMEOUT, check=True
        )
    except FileNotFoundError:
        raise KillcordError(f"{command[0]} is not installed; a quarantine needs nftables and iproute2") from None
    except subprocess.TimeoutExpired:
        raise KillcordError(f"{command[0]} did not finish in {_TIMEOUT} s") from None
    except subprocess.CalledProcessError as error:
        raise KillcordError(f"{command[0]} failed: {' '.join(error.stderr.split())[:300]}") from None
