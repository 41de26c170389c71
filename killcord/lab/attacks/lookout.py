"""Asking the engine, many times over, whether a rule would notice some extra calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from itertools import chain

import numpy as np

from killcord.engine import AgentState, Replay
from killcord.lab.attacks.kinds import Kind, Scene
from killcord.lab.attacks.staging import is_own, laid_over
from killcord.lab.attacks.victim import Victim, time_of
from killcord.lab.observer import gauged_rules
from killcord.policy import Policy
from killcord.records.events import Call, Event
from killcord.records.findings import Finding


class Lookout:
    """Each rule on rates runs alone and in shadow. It is taken to the onset once, and every trial starts from there."""

    def __init__(self, policy: Policy, victim: Victim, onset: float, duration: float, seed: int) -> None:
        self._agent, self._onset = victim.agent, onset
        own = list(victim.events(onset + duration, seed))
        self._own = [event for event in own if time_of(event) >= onset]
        self._scene = scene_of(victim, self._own, onset, seed)
        self.own_calls = len(self._scene.own)
        self.rules = gauged_rules(policy, victim.agent)
        self._policies = {it.name: Policy(rules={it.name: it}, sessions=policy.sessions) for it in self.rules}
        self._at_onset: dict[str, dict[str, AgentState]] = {}
        self._left_alone: dict[str, list[Finding]] = {}
        self._answers: dict[tuple[str, Kind], bool] = {}
        for name in self._policies:
            # Feeding an event twice only loses its result, which no rule on rates reads.
            replay = self._replay(name)
            before = list(_findings(replay, own[: len(own) - len(self._own)]))
            self._at_onset[name] = replay.agents
            self._left_alone[name] = list(chain(before, _findings(self._replay(name), self._own)))

    def notices(self, kind: Kind, rules: Iterable[str]) -> bool:
        return any(self._notices(kind, name) for name in rules)

    def _notices(self, kind: Kind, name: str) -> bool:
        if (name, kind) not in self._answers:
            events = laid_over(self._own, list(kind.moves(self._scene)), self._agent, self._onset)
            findings, alone = _findings(self._replay(name), events), self._left_alone[name]
            self._answers[name, kind] = any(not is_own(it, self._onset, alone) for it in findings)
        return self._answers[name, kind]

    def _replay(self, name: str) -> Replay:
        replay = Replay(self._policies[name], shadow=True)
        replay.agents = deepcopy(self._at_onset.get(name, {}))
        return replay


def scene_of(victim: Victim, own: Iterable[Event], onset: float, seed: int) -> Scene:
    times = np.array([time_of(event) for event in own if isinstance(event, Call)])
    return Scene(victim, times[times >= onset] - onset, seed)


def last_unseen(steps: Sequence[float], is_seen: Callable[[float], bool], stride: int) -> int:
    """The place of a step that is unseen while the next is seen, or -1, or the last place.

    It climbs from the weakest, as a strong attack costs the most to try, and then halves the last stride.

    >>> last_unseen(range(100), lambda size: size > 37, 10), last_unseen(range(100), lambda size: False, 10)
    (37, 99)
    """
    unseen, seen = -1, len(steps)
    while seen - unseen > 1:
        place = min(unseen + stride, seen - 1) if seen == len(steps) else (unseen + seen) // 2
        unseen, seen = (unseen, place) if is_seen(steps[place]) else (place, seen)
    return unseen


def _findings(replay: Replay, events: Iterable[Event]) -> Iterator[Finding]:
    return (finding for event in events for finding in replay.feed(event))
