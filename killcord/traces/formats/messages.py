"""Lists of OpenAI or Anthropic messages. One reader takes both, as they look alike until the first tool call."""

from collections.abc import Iterable, Iterator
from typing import Any

from killcord.records.events import Event
from killcord.traces.formats import anthropic, openai
from killcord.traces.shapes import Object, as_object, name_in, object_in, objects_in
from killcord.traces.source import Source
from killcord.traces.transcript import Transcript


def recognises(record: Object) -> bool:
    return "role" in record or _list_key(record) is not None or record.get("type") == "function_call"


def read(values: Iterable[Any], source: Source) -> Iterator[Event]:
    """A file holds one message to a line, or conversations: lists of messages, or request bodies."""
    agent = source.agent or source.name
    loose, conversations = Transcript(agent, source.name), 0
    for value in values:
        is_many = isinstance(value, list) and value and _is_conversation(value[0])
        for one in source.numbered("conversation", value) if is_many else (value,):
            if not _is_conversation(one):
                _add(loose, as_object(one, "a message"), f"line-{source.line}")
                yield from loose.ready()
                continue
            conversations += 1
            transcript = Transcript(agent, source.name if conversations == 1 else f"{source.name}#{conversations}")
            for number, message in enumerate(source.numbered("message", _messages_of(one)), 1):
                _add(transcript, as_object(message, "a message"), f"message-{number}")
                yield from transcript.ready()
            yield from transcript.rest()
    yield from loose.rest()


def _add(transcript: Transcript, message: Object, turn: str) -> None:
    transcript.at(message.get("timestamp"))
    role = (name_in(message, "role") or "").strip().lower()
    if not role:
        openai.add_item(transcript, message)
    elif role in ("tool", "function"):
        openai.add_chat_result(transcript, message)
    else:
        anthropic.add_message(transcript, "system" if role == "developer" else role, message, turn)
        openai.add_chat_calls(transcript, message, turn)


def _list_key(record: Object) -> str | None:
    return next((key for key in ("messages", "input", "choices") if isinstance(record.get(key), list)), None)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and "role" not in value and _list_key(value) is not None)


def _messages_of(conversation: list[Any] | Object) -> list[Any]:
    if isinstance(conversation, list):
        return conversation
    key = _list_key(conversation) or "messages"
    if key == "choices":
        return [object_in(choice, "message") for choice in objects_in(conversation, key)[:1]]
    system = conversation.get("system") or conversation.get("instructions")
    return [*([{"role": "system", "content": system}] if system else []), *conversation[key]]
