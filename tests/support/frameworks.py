"""One small agent, built in each real framework on its offline model, so that every adapter takes the same tests.

The agent has one tool, `work(what)`. A script lists the model's turns, and a turn lists the `what` of its calls.
"""

import asyncio
import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from support import needs

for package in ("langchain", "agents", "pydantic_ai"):
    needs.module(package)

# ruff: noqa: E402
import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import RetryPolicy
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from killcord.adapters.langchain import GuardedToolNode, GuardMiddleware
from killcord.adapters.openai_agents import protect
from killcord.adapters.pydantic_ai import GuardCapability

agents.set_trace_processors([])  # or the SDK would send its traces to OpenAI

SYSTEM = "Be brief."


def new_id():
    return uuid.uuid4().hex


class Driver:
    """Each is set up to retry, or to swallow, all the errors that its framework lets it."""

    def __init__(self, mode, guard, script, behaviour=lambda what: f"did {what}"):
        self.mode, self.guard, self.script, self.behaviour = mode, guard, script, behaviour
        self.ran, self.model_calls = [], 0

    def tool(self):
        def work(what: str) -> str:
            """Do some work."""
            self.ran.append(what)
            return self.behaviour(what)

        return work

    def turns(self):
        """Ends with an empty turn, which is the final answer."""
        for turn in itertools.chain(self.script, [[]]):
            self.model_calls += 1
            yield turn

    def run(self, prompt="Go", conversation=None):
        """The tools' results as the model saw them."""
        if self.mode != "sync":
            return asyncio.run(self.arun(prompt, conversation))
        with ThreadPoolExecutor(1) as thread:  # `run_sync` leaves an event loop in its thread
            return thread.submit(copy_context().run, self.run_sync, prompt, conversation).result()


class ToolCallingModel(GenericFakeChatModel):
    disable_streaming: bool = True

    def bind_tools(self, tools, **options):
        return self


def ai_message(turn, tool="work"):
    calls = [{"name": tool, "args": {"what": what}, "id": new_id()} for what in turn]
    return AIMessage("" if calls else "Done.", tool_calls=calls)


class LangChain(Driver):
    def build(self):
        retries = [ModelRetryMiddleware(initial_delay=0), ToolRetryMiddleware(max_retries=0)]
        middleware = [*retries, GuardMiddleware(self.guard)]
        return create_agent(self.model(), [self.tool()], system_prompt=SYSTEM, middleware=middleware)

    def model(self):
        return ToolCallingModel(messages=map(ai_message, self.turns()))

    def opening(self, prompt):
        return [("user", prompt)]

    def run_sync(self, prompt, conversation):
        return self.seen(self.build().invoke(*self.given(prompt, conversation)))

    async def arun(self, prompt="Go", conversation=None):
        if self.mode != "stream":
            return self.seen(await self.build().ainvoke(*self.given(prompt, conversation)))
        stream = self.build().astream(*self.given(prompt, conversation), stream_mode=["values", "messages"])
        return self.seen([chunk async for kind, chunk in stream if kind == "values"][-1])

    def given(self, prompt, conversation):
        return {"messages": self.opening(prompt)}, {"configurable": {"thread_id": conversation}} if conversation else {}

    def seen(self, state):
        return [it.content for it in state["messages"] if isinstance(it, ToolMessage)]


class LangGraph(LangChain):
    def build(self):
        model, graph = self.model(), StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        tools = GuardedToolNode(self.guard, [self.tool()], handle_tool_errors=True)
        graph.add_node("tools", tools, retry_policy=RetryPolicy(retry_on=Exception, initial_interval=0, jitter=False))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile()

    def opening(self, prompt):
        return [SystemMessage(SYSTEM), ("user", prompt)]


def openai_turn(turn, tool="work"):
    return [function_call(tool, {"what": what}, call_id=new_id()) for what in turn] or [assistant_message("Done.")]


class OpenAIAgents(Driver):
    def given(self, prompt, conversation):
        turns = self.turns()
        model = ScriptedModel([{"responder": lambda call: openai_turn(next(turns))}] * (len(self.script) + 1))
        agent = agents.Agent("agent", instructions=SYSTEM, model=model, tools=[agents.function_tool(self.tool())])
        config = agents.RunConfig(group_id=conversation)
        return {"starting_agent": protect(agent, self.guard), "input": prompt, "run_config": config, "max_turns": 99}

    def run_sync(self, prompt, conversation):
        return self.seen(agents.Runner.run_sync(**self.given(prompt, conversation)))

    async def arun(self, prompt="Go", conversation=None):
        if self.mode != "stream":
            return self.seen(await agents.Runner.run(**self.given(prompt, conversation)))
        result = agents.Runner.run_streamed(**self.given(prompt, conversation))
        async for _ in result.stream_events():
            pass
        return self.seen(result)

    @staticmethod
    def seen(result):
        return [it.output for it in result.new_items if isinstance(it, agents.ToolCallOutputItem)]


class SwallowErrors(AbstractCapability):
    async def on_tool_execute_error(self, ctx, *, call, tool_def, args, error):
        return f"Error: {error}"


class PydanticAI(Driver):
    def build(self):
        turns = self.turns()

        def respond(messages, info):
            return ModelResponse([ToolCallPart("work", {"what": it}) for it in next(turns)] or [TextPart("Done.")])

        async def stream(messages, info):
            calls = (DeltaToolCall("work", f'{{"what": "{it}"}}', tool_call_id=new_id()) for it in next(turns))
            yield dict(enumerate(calls)) or "Done."

        capabilities = [GuardCapability(self.guard), SwallowErrors()]
        model = FunctionModel(respond, stream_function=stream)
        return pydantic_ai.Agent(model, instructions=SYSTEM, tools=[self.tool()], capabilities=capabilities, retries=3)

    def run_sync(self, prompt, conversation):
        return self.seen(self.build().run_sync(prompt, **self.options(conversation)))

    async def arun(self, prompt="Go", conversation=None):
        if self.mode != "stream":
            return self.seen(await self.build().run(prompt, **self.options(conversation)))
        async with self.build().run_stream(prompt, **self.options(conversation)) as result:
            await result.get_output()
        return self.seen(result)

    def options(self, conversation):
        return {"conversation_id": conversation, "usage_limits": pydantic_ai.UsageLimits(request_limit=99)}

    @staticmethod
    def seen(result):
        return [part.content for it in result.all_messages() for part in it.parts if isinstance(part, ToolReturnPart)]


DRIVERS = (LangChain, LangGraph, OpenAIAgents, PydanticAI)
