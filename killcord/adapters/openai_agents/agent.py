"""Protecting an agent, and every agent that it can pass work to."""

import asyncio
import uuid
from typing import Any, TypeVar

from agents import (
    Agent,
    AgentHookContext,
    AgentHooks,
    Handoff,
    ItemHelpers,
    ModelResponse,
    RunContextWrapper,
    Tool,
    TResponseInputItem,
)

from killcord.adapters.openai_agents.context import AgentsRunKilled, prompts, run_of
from killcord.adapters.openai_agents.tools import guarded, is_guarded
from killcord.adapters.runs import Runs
from killcord.errors import KillcordError
from killcord.guard import Guard

_Agent = TypeVar("_Agent", bound=Agent[Any])


def protect(agent: _Agent, guard: Guard) -> _Agent:
    """Guard an agent's tools and MCP servers, and those of its handoffs and of the agents that it uses as tools.

    The agents are changed in place, so that no unguarded twin is left to run by mistake. Their own hooks go on working.
    """
    if isinstance(agent.hooks, _Hooks) and agent.hooks.runs.guard is not guard:
        owner = agent.hooks.runs.guard.agent
        raise KillcordError(f"{agent.name} already has the guard of {owner!r}; build another Agent for this guard")
    _protect(agent, Runs(guard), set())
    return agent


def _protect(agent: Agent[Any], runs: Runs, seen: set[int]) -> None:
    if id(agent) in seen:
        return
    seen.add(id(agent))
    if isinstance(agent.hooks, _Hooks):
        runs = agent.hooks.runs
    else:
        agent.hooks = _Hooks(runs, agent.hooks or AgentHooks())
    tools = [guarded(tool, runs) for tool in agent.tools]
    # The SDK fails concurrent runs of an agent whose tools are assigned.
    if any(new is not old for new, old in zip(tools, agent.tools, strict=True)):
        agent.tools = tools
    if "get_mcp_tools" not in vars(agent):
        _guard_mcp_tools(agent, runs)
    targets = [it._agent_ref and it._agent_ref() if isinstance(it, Handoff) else it for it in agent.handoffs]
    for other in [*targets, *(getattr(tool, "_agent_instance", None) for tool in tools)]:
        if isinstance(other, Agent):
            _protect(other, runs, seen)


def _guard_mcp_tools(agent: Agent[Any], runs: Runs) -> None:
    """A server's tools are listed afresh on every turn."""
    list_tools = agent.get_mcp_tools

    async def get_mcp_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
        return [guarded(tool, runs) for tool in await list_tools(run_context)]

    agent.get_mcp_tools = get_mcp_tools  # type: ignore[method-assign]


class _Hooks(AgentHooks[Any]):
    def __init__(self, runs: Runs, theirs: AgentHooks[Any]) -> None:
        self.runs, self._theirs = runs, theirs

    async def on_start(self, context: AgentHookContext[Any], agent: Agent[Any]) -> None:
        await self._theirs.on_start(context, agent)
        _protect(agent, self.runs, set())  # it may be a clone, or have gained tools

    async def on_handoff(self, context: RunContextWrapper[Any], agent: Agent[Any], source: Agent[Any]) -> None:
        _protect(agent, self.runs, set())  # a handoff may choose its target only now
        await self._theirs.on_handoff(context, agent, source)

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        run = run_of(self.runs, context)
        await asyncio.to_thread(run.check, AgentsRunKilled)
        run.hear(prompts(input_items, system_prompt))
        await self._theirs.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse) -> None:
        run = run_of(self.runs, context)
        run.batch = uuid.uuid4().hex
        run.say("assistant", "".join(ItemHelpers.extract_text(item) or "" for item in response.output))
        await self._theirs.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool) -> None:
        if not is_guarded(tool):
            run_of(self.runs, context).check(AgentsRunKilled)
        await self._theirs.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object) -> None:
        await self._theirs.on_tool_end(context, agent, tool, result)

    async def on_end(self, context: AgentHookContext[Any], agent: Agent[Any], output: Any) -> None:
        await self._theirs.on_end(context, agent, output)
