"""Guarding a function, whichever of Python's four kinds it is."""

import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from typing import Any, Final

from killcord.guard.call import GuardedCall

_ITEMS_REPORTED: Final = 100


def guarded(function: Callable[..., Any], new_call: Callable[[dict[str, Any]], GuardedCall]) -> Callable[..., Any]:
    """A generator is one call, from its first item to its last."""
    name_arguments = _namer(function)

    def run(*args: Any, **kwargs: Any) -> Any:
        with new_call(name_arguments(args, kwargs)) as call:
            call.result = function(*args, **kwargs)
            return call.result

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        async with new_call(name_arguments(args, kwargs)) as call:
            call.result = await function(*args, **kwargs)
            return call.result

    def iterate(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with new_call(name_arguments(args, kwargs)) as call, closing(function(*args, **kwargs)) as items:
            call.result = deque(maxlen=_ITEMS_REPORTED)
            for item in items:
                call.result.append(item)
                yield item

    async def iterate_async(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with new_call(name_arguments(args, kwargs)) as call, aclosing(function(*args, **kwargs)) as items:
            call.result = deque(maxlen=_ITEMS_REPORTED)
            async for item in items:
                call.result.append(item)
                yield item

    kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, run_async),
        (inspect.isasyncgenfunction, iterate_async),
        (inspect.isgeneratorfunction, iterate),
    ]
    wrapper = next((it for is_kind, it in kinds if is_kind(function) or is_kind(type(function).__call__)), run)
    return functools.wraps(function)(wrapper)


def _namer(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    """Rules see arguments by name, defaults included, however the caller passed them."""
    parameters = inspect.signature(function).parameters.values()
    positional = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    rest = next((it.name for it in parameters if it.kind is it.VAR_POSITIONAL), "args")
    defaults = {it.name: it.default for it in parameters if it.default is not it.empty}
    skipped = 1 if positional[:1] in (["self"], ["cls"]) else 0
    names = positional[skipped:]

    def name_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = defaults | kwargs
        named.update(zip(names, args[skipped:], strict=False))
        if len(args) > len(positional):
            named[rest] = args[len(positional) :]
        return named

    return name_arguments
