"""A message of Anthropic's Messages API, in which results sit inside user messages."""

from killcord.traces.shapes import Object, name_in, objects_in, text_of
from killcord.traces.transcript import Transcript


def add_message(transcript: Transcript, role: str, message: Object, turn: str | None) -> None:
    content = message.get("content")
    if not isinstance(content, list) or all(isinstance(part, str) for part in content):
        transcript.message(role, text_of(content))
        return
    for block in objects_in(message, "content"):
        kind = name_in(block, "type") or ""
        if kind.endswith("tool_use"):  # the API's own tools and MCP's have a prefix
            transcript.call(name_in(block, "id"), name_in(block, "name"), block.get("input"), turn)
        elif kind.endswith("tool_result"):
            failed = block.get("is_error") is True
            transcript.result(name_in(block, "tool_use_id"), text_of(block.get("content")), failed=failed)
        elif "text" in block:
            transcript.message(role, text_of(block))
