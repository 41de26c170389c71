"""For each kind of Kubernetes resource, the one setting that holds it, and the mark that lets that be undone."""

from collections.abc import Set
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Final, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from killcord.enforce.cluster import Cluster, Resource
from killcord.enforce.target import Step

AGENT: Final = "killcord/agent"
"""A pod's label. An annotation with this key gives a name that a label cannot hold."""
QUARANTINE: Final = "killcord/quarantine"
HELD: Final = "killcord/held"

Path = tuple[str, ...]


class Kind(NamedTuple):
    name: str
    api: str
    pod: Path
    """Where its pods' metadata is."""
    setting: Path
    held: Any
    verb: str


_TEMPLATE: Final = ("spec", "template")
POD: Final = Kind("pod", "/api/v1", (), ("metadata", "labels", QUARANTINE), "true", "quarantine")
CONTROLLERS: Final = (
    Kind("cronjob", "/apis/batch/v1", ("spec", "jobTemplate", *_TEMPLATE), ("spec", "suspend"), True, "suspend"),
    Kind("job", "/apis/batch/v1", _TEMPLATE, ("spec", "suspend"), True, "suspend"),
    Kind("deployment", "/apis/apps/v1", _TEMPLATE, ("spec", "replicas"), 0, "scale down"),
    Kind("statefulset", "/apis/apps/v1", _TEMPLATE, ("spec", "replicas"), 0, "scale down"),
    Kind("replicaset", "/apis/apps/v1", _TEMPLATE, ("spec", "replicas"), 0, "scale down"),
    # No node has this label.
    Kind("daemonset", "/apis/apps/v1", _TEMPLATE, (*_TEMPLATE, "spec", "nodeSelector", HELD), "true", "unschedule"),
)


class Mark(BaseModel, frozen=True):
    """The `killcord/held` annotation. It is written in the same request as the setting, so neither is ever alone."""

    v: Literal[1] = 1
    kills: list[str]
    was: int | bool | str | None


@dataclass(frozen=True)
class Item:
    cluster: Cluster
    kind: Kind
    resource: Resource

    def __str__(self) -> str:
        return f"{self.kind.name} {self.namespace}/{self.name}"

    def at(self, *path: str) -> Any:
        value: Any = self.resource
        for key in path:
            value = (value or {}).get(key)
        return value

    @property
    def name(self) -> str:
        return str(self.at("metadata", "name"))

    @property
    def namespace(self) -> str:
        return str(self.at("metadata", "namespace"))

    @property
    def agent(self) -> str | None:
        label, annotation = (self.at(*self.kind.pod, "metadata", part, AGENT) for part in ("labels", "annotations"))
        return None if label is None else str(annotation or label)

    @property
    def controller(self) -> Resource | None:
        return next((it for it in self.at("metadata", "ownerReferences") or () if it.get("controller")), None)

    @property
    def finished(self) -> bool:
        ended = (it for it in self.at("status", "conditions") or () if it["type"] in ("Complete", "Failed"))
        return self.at("status", "phase") in ("Succeeded", "Failed") or any(it["status"] == "True" for it in ended)

    @property
    def deleting(self) -> bool:
        return self.at("metadata", "deletionTimestamp") is not None

    @property
    def mark(self) -> Mark | None:
        try:
            return Mark.model_validate_json(self.at("metadata", "annotations", HELD) or "")
        except ValidationError:
            return None

    def to_hold(self, kills: Set[str]) -> list[Step]:
        mark, now = self.mark, self.at(*self.kind.setting)
        if mark and now == self.kind.held and kills <= set(mark.kills):
            return []
        # The first value is kept, whatever was set while it was held.
        mark = Mark(kills=sorted({*kills, *mark.kills}), was=mark.was) if mark else Mark(kills=sorted(kills), was=now)
        return [Step(f"{self.kind.verb} {self}", partial(self._set, self.kind.held, mark.model_dump_json()))]

    def to_restore(self) -> list[Step]:
        if mark := self.mark:
            return [Step(f"restore {self}", partial(self._set, mark.was, None))]
        unreadable = self.at("metadata", "annotations", HELD) is not None
        return [Step(f"restore {self} by hand, as its {HELD} annotation cannot be read")] if unreadable else []

    def to_delete(self) -> list[Step]:
        # With no grace at all, the API would forget the pod without waiting for its node to confirm.
        if self.deleting and (self.at("metadata", "deletionGracePeriodSeconds") or 0) <= 1:
            return [Step(f"see {self} go")]
        options = {"gracePeriodSeconds": 1, "preconditions": {"uid": self.at("metadata", "uid")}}
        return [Step(f"delete {self}", partial(self.cluster.delete, self._path, options))]

    @property
    def _path(self) -> str:
        return f"{self.kind.api}/namespaces/{self.namespace}/{self.kind.name}s/{self.name}"

    def _set(self, value: Any, mark: str | None) -> None:
        changes: Resource = reduce(lambda inner, key: {key: inner}, reversed(self.kind.setting), value)
        # No resourceVersion: every change of status moves it, and a busy controller must not be able to delay a kill.
        changes.setdefault("metadata", {}).update(uid=self.at("metadata", "uid"), annotations={HELD: mark})
        self.cluster.patch(self._path, changes)
