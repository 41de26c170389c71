"""An agent's sessions: opening them, passing state down to sub-agents, and keeping their number bounded."""

from typing import Final

from killcord.engine.bloom import Bloom
from killcord.engine.rulebook import Rulebook
from killcord.engine.state import AgentState, SessionState
from killcord.policy.model import Sessions

_EVICTED_BYTES: Final = 512 * 1024
_MAX_ANCESTORS: Final = 32


class SessionKeeper:
    def __init__(self, rulebook: Rulebook, settings: Sessions) -> None:
        self._rulebook = rulebook
        self._most = settings.max
        self._idle = max([settings.idle, *(rule.memory for rule in rulebook.rules.values() if rule.scope == "session")])

    def use(self, agent: AgentState, name: str, parent: str | None, now: float) -> SessionState:
        session = agent.sessions.get(name) or self._open(agent, name)
        if parent is not None and not session.depth and parent != name:
            self._adopt(session, self.use(agent, parent, None, now))
        agent.sessions.move_to_end(name)
        session.touched = agent.events
        if now > session.seen:
            session.seen = now
        if agent.changed is not None:
            agent.changed.add(name)
        return session

    def evict(self, agent: AgentState, now: float) -> list[SessionState]:
        """Drop the sessions that are idle or over the limit, and return them."""
        evicted = []
        while len(agent.sessions) > 1:
            oldest = next(iter(agent.sessions.values()))
            if oldest.touched == agent.events or (len(agent.sessions) <= self._most and now - oldest.seen < self._idle):
                break
            evicted.append(agent.sessions.pop(oldest.name))
            if agent.changed is not None:
                agent.changed.add(oldest.name)
            for rule, state in self._rulebook.held_in(oldest):
                if rule.must_keep(state):
                    agent.evicted = agent.evicted or Bloom(_EVICTED_BYTES)
                    agent.evicted.add(f"{rule.name}\n{oldest.name}")
        return evicted

    def _open(self, agent: AgentState, name: str) -> SessionState:
        session = agent.sessions[name] = SessionState(name)
        if agent.evicted is not None:
            for rule in self._rulebook.rules.values():
                if rule.scope == "session" and f"{rule.name}\n{name}" in agent.evicted:
                    session.rules[rule.state_key] = rule.recalled()
        return session

    def _adopt(self, child: SessionState, parent: SessionState) -> None:
        line = (parent.name, *parent.ancestors)
        child.ancestors = line if len(line) <= _MAX_ANCESTORS else (*line[: _MAX_ANCESTORS - 1], line[-1])
        child.depth = parent.depth + 1
        for rule, state in self._rulebook.held_in(parent):
            own = child.rules.get(rule.state_key)
            if own is None or (rule.must_keep(state) and not rule.must_keep(own)):
                child.rules[rule.state_key] = rule.inherit(state)
