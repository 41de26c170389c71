"""An anomaly detector and kill switch for AI agents."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from killcord.guard import Guard, Killed, Refused

__all__ = ["Guard", "Killed", "Refused"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing any other part of the package does not load the guard.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from killcord import guard

    return getattr(guard, name)
