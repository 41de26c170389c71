"""Ways to put a guard in front of an agent's tools. Each framework has a module, and only that module imports it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from killcord.adapters.errors import RunKilled

__all__ = ["RunKilled"]


def __getattr__(name: str) -> Any:
    # On first use, since the Claude Code hook starts for every tool call and must not load the guard.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from killcord.adapters import errors

    return getattr(errors, name)
