"""How an action ends when it does not commit. Each text is fit to show to a model."""

from killcord.actions.record import ActionRecord
from killcord.errors import KillcordError


class ActionError(KillcordError):
    def __init__(self, message: str, record: ActionRecord | None = None) -> None:
        super().__init__(message)
        self.record = record


class Abandoned(ActionError):
    """Nothing was done, and the same key may be run again."""


class PreconditionFailed(Abandoned):
    pass


class ApprovalExpired(Abandoned):
    pass


class RolledBack(ActionError):
    """Whatever was done has been undone. The key is spent."""


class NeedsReview(ActionError):
    """The action waits for a person. It must not be run under another key, as it may have happened."""


class KeyReused(ActionError):
    """The key belongs to another action, or to other arguments."""


class StillRunning(ActionError):
    """Another worker has the same key in hand, and did not finish in the time allowed."""


class CannotMerge(Exception):
    """Raised by an update's own code when the intent makes no sense on the value that is there now."""


class LedgerError(KillcordError):
    """The step could not be recorded, so it was not taken. Recovery carries on from the last one that was."""


class LeaseLost(LedgerError):
    """Another worker has taken the action over. Running the same key again gives its result."""

    def __init__(self, action: str, action_id: str) -> None:
        super().__init__(f"another worker has taken over {action} ({action_id}); run the same key again for its result")


class Postponed(LedgerError):
    """Recovery has no guard's answer, which is no reason to give the action up."""


class NoLedger(LedgerError):
    def __init__(self, file: object) -> None:
        super().__init__(f"there is no ledger at {file}; set KILLCORD_LEDGER to the one that the agents use")
