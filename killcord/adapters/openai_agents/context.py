"""Reading a run, and what was said in it, from the SDK's context."""

import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from agents import AgentsException, RunContextWrapper, get_current_trace
from agents.tool_context import ToolContext

from killcord.adapters.errors import RunKilled
from killcord.adapters.runs import Run, Runs, Said


class AgentsRunKilled(RunKilled, AgentsException):
    """The SDK lets its own exceptions out of a tool, and wraps any other in a `UserError`."""


def run_of(runs: Runs, context: RunContextWrapper[Any]) -> Run:
    # The SDK has no id for a run. Its `usage` is the one object that all of a run's contexts share, also on resuming.
    run_id = vars(context.usage).setdefault("_killcord_run", uuid.uuid4().hex)
    config = context.run_config if isinstance(context, ToolContext) else None
    return runs.get(run_id, (config and config.group_id) or getattr(get_current_trace(), "group_id", None))


def prompts(items: Iterable[Any], instructions: object) -> Iterator[Said]:
    for item in items:
        if isinstance(item, dict) and item.get("role") in ("user", "system", "developer"):
            content = item.get("content") or ""
            yield item["role"], content if isinstance(content, str) else "\n".join(it.get("text", "") for it in content)
    if isinstance(instructions, str):
        yield "system", instructions
