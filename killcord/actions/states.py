"""An action's life. Each state is written to the ledger before the work that it names is done."""

from enum import StrEnum
from typing import Final

from killcord.errors import KillcordError


class State(StrEnum):
    PROPOSED = "proposed"
    APPROVED = "approved"
    IN_FLIGHT = "in-flight"
    """The effect may or may not have happened, and only the target knows."""
    VERIFYING = "verifying"
    VERIFIED = "verified"
    COMMITTED = "committed"
    UNDOING = "undoing"
    ROLLED_BACK = "rolled-back"
    ABANDONED = "abandoned"
    """Nothing was done, so the key may be run again."""
    NEEDS_REVIEW = "needs-review"


class Signal(StrEnum):
    PROPOSE = "propose"
    APPROVE = "approve"
    SEND = "send"
    MISS = "miss"
    """The effect did not happen."""
    DOUBT = "doubt"
    """An earlier request may have landed after all."""
    ANSWER = "answer"
    CONFIRM = "confirm"
    COMMIT = "commit"
    UNDO = "undo"
    CLEAR = "clear"
    """No trace of the effect is left."""
    ABANDON = "abandon"
    PAUSE = "pause"


# A pair that is not listed is an error.
TRANSITIONS: Final = {
    (State.PROPOSED, Signal.APPROVE): State.APPROVED,
    (State.PROPOSED, Signal.DOUBT): State.IN_FLIGHT,
    (State.PROPOSED, Signal.ABANDON): State.ABANDONED,
    (State.APPROVED, Signal.SEND): State.IN_FLIGHT,
    (State.APPROVED, Signal.DOUBT): State.IN_FLIGHT,
    (State.APPROVED, Signal.ABANDON): State.ABANDONED,
    (State.APPROVED, Signal.PAUSE): State.NEEDS_REVIEW,
    (State.IN_FLIGHT, Signal.ANSWER): State.VERIFYING,
    (State.IN_FLIGHT, Signal.MISS): State.APPROVED,
    (State.IN_FLIGHT, Signal.CONFIRM): State.VERIFIED,
    (State.IN_FLIGHT, Signal.UNDO): State.UNDOING,
    (State.IN_FLIGHT, Signal.PAUSE): State.NEEDS_REVIEW,
    (State.VERIFYING, Signal.CONFIRM): State.VERIFIED,
    (State.VERIFYING, Signal.UNDO): State.UNDOING,
    (State.VERIFYING, Signal.CLEAR): State.ROLLED_BACK,
    (State.VERIFYING, Signal.PAUSE): State.NEEDS_REVIEW,
    (State.VERIFIED, Signal.COMMIT): State.COMMITTED,
    (State.COMMITTED, Signal.UNDO): State.UNDOING,
    (State.UNDOING, Signal.SEND): State.UNDOING,
    (State.UNDOING, Signal.CLEAR): State.ROLLED_BACK,
    (State.UNDOING, Signal.PAUSE): State.NEEDS_REVIEW,
    (State.ABANDONED, Signal.PROPOSE): State.PROPOSED,
    # Only an operator gives these: the first two settle it, and the rest go back to where it paused.
    (State.NEEDS_REVIEW, Signal.COMMIT): State.COMMITTED,
    (State.NEEDS_REVIEW, Signal.CLEAR): State.ROLLED_BACK,
    (State.NEEDS_REVIEW, Signal.APPROVE): State.APPROVED,
    (State.NEEDS_REVIEW, Signal.DOUBT): State.IN_FLIGHT,
    (State.NEEDS_REVIEW, Signal.ANSWER): State.VERIFYING,
    (State.NEEDS_REVIEW, Signal.UNDO): State.UNDOING,
}

AT_REST: Final = frozenset({State.COMMITTED, State.ROLLED_BACK, State.ABANDONED, State.NEEDS_REVIEW})
"""No worker has anything left to do. In any other state one holds a lease, or recovery is due."""


def state_named(name: str) -> State:
    try:
        return State(name)
    except ValueError:
        raise KillcordError(f"an action's state is one of: {', '.join(State)}") from None


def way_back(paused_in: State) -> Signal:
    """
    >>> way_back(State.UNDOING)
    <Signal.UNDO: 'undo'>
    """
    return next(signal for signal in Signal if TRANSITIONS.get((State.NEEDS_REVIEW, signal)) is paused_in)
