"""The agents of one partition, and their rows in the checkpoint.

Each session has a row of its own, so that a checkpoint writes only those that changed. After a restart the rows stay
as bytes until their agent is next heard from, so that recovery does not wait for the whole fleet to be parsed.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, islice
from typing import Final

from killcord.engine import AgentState, Engine
from killcord.engine.bloom import Bloom
from killcord.engine.codec import StateCodec

MAX_AGENTS: Final = 250_000
_FORGET_AFTER: Final = 30 * 86_400
_CANDIDATES: Final = 20


class Fleet:
    def __init__(self, rows: Mapping[str, bytes]) -> None:
        self.agents: dict[str, AgentState] = {}
        self.changed: set[str] = set()
        self._dropped: dict[str, None] = {}
        self._stored: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        for key, row in rows.items():
            if key.startswith("agent\n"):
                self._stored[key.split("\n", 2)[1]][key] = row

    def __len__(self) -> int:
        return len(self.agents) + len(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self.agents or name in self._stored

    def names(self) -> list[str]:
        return [*self.agents, *self._stored]

    def use_engine(self, engine: Engine) -> None:
        self._engine = engine
        self._codec = StateCodec(engine.policy.rules.values())

    def get(self, name: str) -> AgentState:
        agent = self.agents.get(name)
        if agent is None:
            agent = self.agents[name] = self._load(name, self._stored.pop(name, {}))
        return agent

    def make_room(self, now: float) -> bool:
        """Whether one more agent fits, if need be in place of one that is long idle and has nothing to keep."""
        if len(self) < MAX_AGENTS:
            return True
        for name in list(islice(chain(self._stored, self.agents), _CANDIDATES)):
            agent = self.get(name)
            del self.agents[name]
            if self._forgettable(agent, now):
                self.changed.discard(name)
                keys = [f"agent\n{name}", *(_session_key(name, it) for it in {*agent.sessions, *(agent.changed or ())})]
                self._dropped |= dict.fromkeys(keys)
                return True
            self.agents[name] = agent  # to the back, so that the next search tries others
        return False

    def checkpoint(self) -> dict[str, bytes | None]:
        rows: dict[str, bytes | None] = dict(self._dropped)
        dump = self._codec.dump
        for name in self.changed:
            agent = self.agents[name]
            rows[f"agent\n{name}"] = dump(agent)
            for session_name in agent.changed or ():
                session = agent.sessions.get(session_name)
                rows[_session_key(name, session_name)] = dump(session) if session else None
                if session is None and agent.evicted and f"agent\n{name}\nevicted" not in rows:
                    rows[f"agent\n{name}\nevicted"] = agent.evicted.encode().encode()
            agent.changed = set()
        self.changed, self._dropped = set(), {}
        return rows

    def _load(self, name: str, rows: dict[str, bytes]) -> AgentState:
        row = rows.pop(f"agent\n{name}", None)
        agent = self._codec.load_agent(row) if row else AgentState(name)
        if evicted := rows.pop(f"agent\n{name}\nevicted", None):
            agent.evicted = Bloom.decode(evicted.decode())
        # A parent is touched by the same event as its child, and just before it.
        for session in sorted(map(self._codec.load_session, rows.values()), key=lambda it: (it.touched, it.depth)):
            agent.sessions[session.name] = session
            if session.breakers:
                agent.tripped.add(session.name)
        agent.changed = set()
        return agent

    def _forgettable(self, agent: AgentState, now: float) -> bool:
        rulebook = self._engine.rulebook
        idle = max([_FORGET_AFTER, *(rule.memory for rule in rulebook.rules.values())])
        scopes = (agent, *agent.sessions.values())
        return (
            now - agent.clock > idle
            and not (agent.epoch or agent.evicted or self._engine.halts.touches(agent.name))
            and not any(rule.must_keep(state) for scope in scopes for rule, state in rulebook.held_in(scope))
        )


def _session_key(agent: str, session: str) -> str:
    return f"agent\n{agent}\nsession\n{session}"
