"""Kills and quarantines on Kubernetes. Names are matched here, and never become part of a request."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Final

from killcord.enforce.cluster import Cluster
from killcord.enforce.resources import AGENT, CONTROLLERS, POD, QUARANTINE, Item, Kind
from killcord.enforce.target import CannotQuarantine, Step, is_agent_name
from killcord.errors import KillcordError

_NAMESPACE: Final = re.compile(r"[a-z0-9-]{1,63}")
_CILIUM: Final = "/apis/cilium.io/v2"
_CILIUM_NEEDS: Final = (
    "ciliumclusterwidenetworkpolicies/killcord-quarantine",
    "ciliumclusterwideenvoyconfigs/killcord-honeypot",
)


class Kubernetes:
    finds_agents_by = f"--context, --namespace and its pods' {AGENT} label"

    def __init__(self, cluster: Cluster, namespaces: Sequence[str] = (), name: str | None = None) -> None:
        for namespace in namespaces:
            if not _NAMESPACE.fullmatch(namespace):
                raise KillcordError(f"{namespace} is not the name of a namespace; give --namespace once for each")
        self.cluster = cluster
        self.name = f"kubernetes:{name or ','.join(sorted(namespaces))[:200] or 'all'}"
        self.strangers: dict[str, str] = {}
        """For an agent being ended, a controller of its that killcord cannot hold. Its pod may be gone for a while."""
        self._scopes = [f"/namespaces/{namespace}" for namespace in namespaces] or [""]

    def survey(self, also: Set[str]) -> Mapping[str, "_Agent"]:
        found: defaultdict[str, list[Item]] = defaultdict(list, {agent: [] for agent in also})
        # Pods come last, so that one made before its controller was seen to be held is not missed.
        for kind in (*CONTROLLERS, POD):
            for item in self._items(kind):
                if item.agent and is_agent_name(item.agent):
                    found[item.agent].append(item)
        return {agent: _Agent(self, agent, items) for agent, items in found.items()}

    def _items(self, kind: Kind) -> Iterator[Item]:
        for scope in self._scopes:
            # A selector cannot look at a controller's pod template.
            resources = self.cluster.items(f"{kind.api}{scope}/{kind.name}s", AGENT if kind is POD else "")
            yield from (Item(self.cluster, kind, resource) for resource in resources)


@dataclass(frozen=True)
class _Agent:
    target: Kubernetes
    name: str
    items: list[Item]

    @property
    def held_for(self) -> Set[str]:
        marks = (item.mark for item in self.items if not _follows_deployment(item))
        return {kill for mark in marks if mark for kill in mark.kills}

    def to_end(self, kills: Set[str]) -> list[Step]:
        known = {item.at("metadata", "uid") for item in self.items}
        steps, live = [], [item for item in self.items if not item.finished]
        for item in live:
            owner = item.controller
            if owner and owner["uid"] not in known and not item.deleting:
                self.target.strangers[self.name] = f"{owner['kind']} {item.namespace}/{owner['name']}"
            if item.kind is POD:
                steps += item.to_delete()
            elif not _follows_deployment(item):
                steps += item.to_hold(kills)
            elif item.at("spec", "replicas"):
                steps.append(Step(f"see {item} scaled down by its deployment"))
        if stranger := self.target.strangers.get(self.name):
            steps.insert(0, Step(f"stop {stranger} by hand, as it may bring the agent back"))
        return steps

    def to_quarantine(self, kills: Set[str]) -> list[Step]:
        pods = [item for item in self.items if item.kind is POD and not item.finished]
        if not pods:
            raise CannotQuarantine("it has no pod to redirect")
        if any(pod.at("spec", "hostNetwork") for pod in pods):
            raise CannotQuarantine("a pod of it uses the host's network")
        for needed in _CILIUM_NEEDS:
            resource = self.target.cluster.get(f"{_CILIUM}/{needed}")
            conditions = (resource or {}).get("status", {}).get("conditions", ())
            if resource is None or any(it["type"] == "Valid" and it["status"] == "False" for it in conditions):
                raise CannotQuarantine(f"{needed} is missing or invalid; apply deploy/cilium")
        return [step for pod in pods for step in pod.to_hold(kills) or self._to_take_effect(pod)]

    def to_restore(self) -> list[Step]:
        self.target.strangers.pop(self.name, None)
        return [step for item in self.items if not _follows_deployment(item) for step in item.to_restore()]

    def _to_take_effect(self, pod: Item) -> list[Step]:
        """A label does nothing until Cilium has given the pod a new identity, and the policy that goes with it."""
        endpoint = self.target.cluster.get(f"{_CILIUM}/namespaces/{pod.namespace}/ciliumendpoints/{pod.name}")
        status = (endpoint or {}).get("status", {})
        if status.get("state") == "ready" and f"k8s:{QUARANTINE}=true" in status.get("identity", {}).get("labels", ()):
            return []
        return [Step(f"see Cilium apply the quarantine to {pod}")]


def _follows_deployment(item: Item) -> bool:
    """Such a replica set gets its size, and a copy of the annotations, from its deployment."""
    return item.kind.name == "replicaset" and (item.controller or {}).get("kind") == "Deployment"
