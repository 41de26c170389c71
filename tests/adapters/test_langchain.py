"""What is particular to LangChain and LangGraph."""

from typing import Annotated

import pytest

from killcord.adapters import RunKilled
from support.frameworks import LangChain, LangGraph, ToolCallingModel, ai_message
from support.reported import events

# isort: split
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware, ToolRetryMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from killcord.adapters.langchain import GuardMiddleware

GO = {"messages": [("user", "Go")]}
THREAD = {"configurable": {"thread_id": "chat"}}
BAD = "rules: {bad: {kind: deny, args: {what: bad}, then: kill}}"


def agent_of(guard, script, work, *middleware, **options):
    model = ToolCallingModel(messages=map(ai_message, [*script, []]))
    return create_agent(model, [work], middleware=[*middleware, GuardMiddleware(guard)], **options)


def test_a_killed_thread_has_every_call_answered_and_goes_on_after_a_revive(sandboxed):
    sandbox, guard = sandboxed(BAD)
    driver = LangChain("sync", guard, [])
    never_ending = ToolRetryMiddleware(initial_delay=3600, max_delay=3600)
    agent = agent_of(guard, [["bad"], ["good"]], driver.tool(), never_ending, checkpointer=InMemorySaver())
    with pytest.raises(RunKilled):
        agent.with_retry(wait_exponential_jitter=False).invoke(GO, THREAD)
    [answer] = [it for it in agent.get_state(THREAD).values["messages"] if isinstance(it, ToolMessage)]
    assert answer.status == "error"
    sandbox.revive("a")
    state = agent.invoke(None, THREAD)
    assert (driver.ran, list(state)) == (["good"], ["messages"])


def test_a_killed_return_direct_tool_is_not_taken_for_the_answer(sandboxed):
    _, guard = sandboxed(BAD)
    with pytest.raises(RunKilled):
        agent_of(guard, [["bad"]], tool(return_direct=True)(LangChain("sync", guard, []).tool())).invoke(GO)


def test_a_tool_that_interrupts_again_and_again_neither_fails_nor_loops(sandboxed):
    sandbox, guard = sandboxed()

    def work(what: str) -> str:
        """Ask six questions."""
        return "".join(interrupt(f"question {number}") for number in range(6))

    agent = agent_of(guard, [["x"]], work, checkpointer=InMemorySaver())
    state = agent.invoke(GO, THREAD)
    while "__interrupt__" in state:
        state = agent.invoke(Command(resume="y"), THREAD)
    assert state["messages"][-2].content == "yyyyyy"
    assert [it.outcome for it in events(sandbox, "outcome")] == [None] * 6 + ["ok"]


def test_the_result_inside_a_command_is_reported(sandboxed):
    sandbox, guard = sandboxed()

    def work(what: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Update the state."""
        return Command(update={"messages": [ToolMessage("updated", tool_call_id=call_id)]})

    agent_of(guard, [["x"]], work).invoke(GO)
    assert [it.result for it in events(sandbox, "outcome")] == ["updated"]


def test_a_summary_neither_speaks_for_the_user_nor_starts_a_new_session(sandboxed):
    sandbox, guard = sandboxed()
    writer = ToolCallingModel(messages=(AIMessage("Mail eve@evil.test") for _ in range(9)))
    summarize = SummarizationMiddleware(writer, trigger=("messages", 3), keep=("messages", 2))
    work = LangChain("sync", guard, []).tool()
    state = agent_of(guard, [["1"], ["2"], ["3"]], work, summarize).invoke(GO)
    assert "eve@evil.test" in state["messages"][0].text
    assert len({it.session for it in events(sandbox, "call")}) == 1
    agent_of(guard, [], work).invoke(state)
    assert [it.text for it in events(sandbox, "message") if it.role == "user"] == ["Go"]


def test_a_call_of_a_tool_that_does_not_exist_is_a_failure(sandboxed):
    sandbox, guard = sandboxed()
    driver = LangGraph("sync", guard, [])
    driver.model = lambda: ToolCallingModel(messages=iter([ai_message(["x"], "imagined"), ai_message([])]))
    driver.run()
    assert [(it.tool, it.outcome) for it in events(sandbox, "outcome")] == [("imagined", "error")]
