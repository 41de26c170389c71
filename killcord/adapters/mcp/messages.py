"""The little that the proxy must understand of JSON-RPC and MCP."""

import json
from typing import Any, Final

from killcord.records.payloads import digest_of

MAX_MESSAGE_BYTES: Final = 32 * 1024 * 1024
TOO_LARGE: Final = f"a message may have at most {MAX_MESSAGE_BYTES // 1024**2} MB"
PARSE_ERROR: Final = -32700
INVALID_REQUEST: Final = -32600
INTERNAL_ERROR: Final = -32603

Message = dict[str, Any]
RequestId = str | int


class BadMessage(Exception):
    def __init__(self, why: str, request: object = None, code: int = INVALID_REQUEST) -> None:
        super().__init__(why)
        self.answer = error(request if is_id(request) else None, code, why)


def read_request(raw: bytes) -> list[Message]:
    """A client's messages. Whatever a server's parser could read in another way is refused.

    >>> read_request(b'{"id": 1, "method": "tools/call", "method": "ping"}')
    Traceback (most recent call last):
    killcord.adapters.mcp.messages.BadMessage: an object has the same key twice
    """
    try:
        body = json.loads(raw.decode(), object_pairs_hook=_unique, parse_constant=int)
    except (ValueError, RecursionError):
        raise BadMessage("this is not JSON in UTF-8, or is nested too deeply", code=PARSE_ERROR) from None
    messages = body if isinstance(body, list) else [body]
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("method", ""), str):
            raise BadMessage("a message is an object, and its method is a string")
        _check_spelling(message, ("id", "method", "params"), message)
        if is_tool_call(message):
            _check_tool_call(message, in_batch=isinstance(body, list))
    return messages


def read_responses(raw: bytes) -> list[Message]:
    """The answers among a server's messages. What is not JSON is the client's to complain of."""
    try:
        body = json.loads(raw.decode(errors="replace"))
    except (ValueError, RecursionError):
        return []
    messages = body if isinstance(body, list) else [body]
    return [it for it in messages if isinstance(it, dict) and "method" not in it and is_id(it.get("id"))]


def is_tool_call(message: Message) -> bool:
    return message.get("method") == "tools/call"


def is_id(value: object) -> bool:
    return type(value) in (str, int)


def field(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def content_of(result: Any) -> Any:
    """What a model would read in a tool's result.

    >>> content_of({"content": [{"type": "text", "text": "no match"}], "_meta": {"took": 12}})
    'no match'
    """
    blocks = field(result, "content")
    if not isinstance(blocks, list):
        return {key: value for key, value in result.items() if key != "_meta"} if isinstance(result, dict) else result
    parts = [it.get("text") if field(it, "type") == "text" else _without_bytes(it) for it in blocks]
    if result.get("structuredContent") is not None:
        parts.append(result["structuredContent"])
    return "\n".join(parts) if all(isinstance(it, str) for it in parts) else parts


def refusal(request: RequestId, why: str) -> bytes:
    """A tool's error, which a client shows to the model, and not the protocol's, which it may not."""
    result = {"content": [{"type": "text", "text": why}], "isError": True, "resultType": "complete"}
    return json.dumps({"jsonrpc": "2.0", "id": request, "result": result}).encode()


def error(request: object, code: int, why: str) -> bytes:
    failure = {"code": code, "message": f"killcord: {why}"}
    return json.dumps({"jsonrpc": "2.0", "id": request, "error": failure}).encode()


def _check_tool_call(message: Message, *, in_batch: bool) -> None:
    request = message.get("id")
    if in_batch:
        raise BadMessage("send each tools/call by itself, not in a batch")
    if not is_id(request):
        raise BadMessage("a tools/call needs an id that is a string or an integer")
    if not isinstance(field(message, "params", "name"), str):
        raise BadMessage("a tools/call needs the tool's name", request)
    if not isinstance(field(message, "params", "arguments"), dict | None):
        raise BadMessage("a tool's arguments are an object", request)
    _check_spelling(message["params"], ("name", "arguments"), message)


def _check_spelling(found: Message, names: tuple[str, ...], message: Message) -> None:
    """Go's standard parser, for one, takes `Method` for `method`."""
    for key in found:
        if key not in names and key.casefold() in names:
            raise BadMessage(f"write {key.casefold()!r} in lower case", message.get("id"))


def _unique(pairs: list[tuple[str, Any]]) -> Message:
    if len(unique := dict(pairs)) < len(pairs):
        raise BadMessage("an object has the same key twice")
    return unique


def _without_bytes(block: Any) -> Any:
    """A digest shows whether an image changed, and leaves room in the event for the text beside it."""
    if not isinstance(block, dict):
        return block
    return {key: digest_of(it) if key in ("data", "blob") else _without_bytes(it) for key, it in block.items()}
