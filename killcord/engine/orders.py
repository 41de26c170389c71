"""What an operator's order does to one agent's state."""

from killcord.engine import breakers
from killcord.engine.state import AgentState, ScopeState
from killcord.engine.turn import Turn
from killcord.records.control import Kill, Rebase, Reset


def revived_scopes(agent: AgentState, kill: Kill) -> list[ScopeState]:
    """Where a lifted kill's causes are cleared. An operator's kill had none, so lifting it refills no limit."""
    if kill.rule is None:
        return []
    if kill.session is None:
        return [agent, *agent.sessions.values()]
    return [session for session in agent.sessions.values() if kill.session in (session.name, *session.ancestors)]


def revive(turn: Turn, kill: Kill) -> None:
    agent = turn.agent
    for scope in revived_scopes(agent, kill):
        breakers.reset(turn, scope, "the agent was revived")
        turn.rulebook.forgive(scope, kill)
    if kill.rule is None:
        return
    if agent.changed is not None:
        agent.changed.update(agent.sessions)
    if kill.session is None:
        agent.epoch, agent.epoch_began = max(agent.epoch, kill.epoch + 1), turn.now
    elif kill.rule == "escalation":
        agent.strikes.clear()


def reset(turn: Turn, order: Reset) -> str | None:
    """Returns why the order cannot be carried out, if it cannot."""
    agent = turn.agent
    for scope in [agent, *(agent.sessions[name] for name in sorted(agent.tripped))]:
        breakers.reset(turn, scope, f"{order.by} reset it", order.breaker)
    return None if turn.outputs else f"{agent.name} has no open breaker {order.breaker or ''}".strip()


def rebase(turn: Turn, order: Rebase) -> str | None:
    """Returns why the order cannot be carried out, if it cannot."""
    agent = turn.agent
    rules = [rule for rule in turn.rulebook.rules.values() if rule.statistical and order.rule in (None, rule.name)]
    for rule in rules:
        scopes: list[ScopeState] = list(agent.sessions.values()) if rule.scope == "session" else [agent]
        for scope in scopes:
            rule.on_rebase(scope.rules.setdefault(rule.state_key, rule.new_state()), order.per_minute)
        if rule.scope == "session" and agent.changed is not None:
            agent.changed.update(agent.sessions)
    return None if rules else f"the policy has no statistical rule {order.rule or ''}".strip()
