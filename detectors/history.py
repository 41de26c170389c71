"""What a session has lately called and been told, and so whether it is getting anywhere."""

from dataclasses import dataclass, field, replace
from typing import Final

from killcord.detectors.noise import NOISE, checksum, without_noise

_MAX_KEPT_TEXT: Final = 512
_MAX_FORMER: Final = 24
_WHOLE_BELOW: Final = 128
"""A result this short is taken to be all there was, even if it comes with a digest."""
_RESULT_BITS: Final = 0xFFFFFF

Entry = tuple[int, int, int | None, int | None]
"""Of one call: the stretch in which it was last made, how often it was made there, and the checksums of its last result
with and without noise. Tuples are small when saved, and can be shared by copies of a history."""


@dataclass(slots=True)
class History:
    """A stretch is the time since something new last happened: a new call, or a new result for an old one.

    Counting each call within the stretch finds a cycle of any length and in any order, without searching for one:

    >>> history = History()
    >>> [history.add_call(call, capacity=80) for call in (1, 2, 1, 2, 2, 1, 3, 2)]
    [1, 1, 1, 2, 3, 2, 1, 1]
    """

    calls: dict[int, Entry] = field(default_factory=dict)
    """By fingerprint, least recently made first."""
    stretch: int = 0
    stale: int = 0
    """The calls of this stretch that had been made before."""
    old_calls: int = 0
    """The calls since the last new one, whatever they brought."""
    last_new: int = 0
    """The stretch that the last new call began."""
    waiting_since: float | None = None
    seen: float = 0.0
    failed: bool = False
    """A call of this stretch ended in an error."""
    reported: int = -1
    """The stretch in which the loop last drew an objection."""
    is_root: bool = True
    """Its session has no parent."""
    former: tuple[int, ...] = ()
    """Results that have been replaced. To go back to one is no progress."""
    kept_call: int = 0
    kept_text: str | None = None
    """The latest first result. Taking out noise is slow and most calls never come back, so it waits until one does."""

    def fork(self) -> "History":
        return replace(self, calls=self.calls.copy())

    def begin_stretch(self) -> None:
        self.stretch += 1
        self.stale = 0
        self.waiting_since = None
        self.failed = False

    def start_afresh(self) -> None:
        """`begin_stretch` and more, spelt out because nearly every call comes here."""
        self.last_new = self.stretch = self.stretch + 1
        self.stale = self.old_calls = 0
        self.waiting_since = None
        self.failed = False

    def excuse_wait(self, since: float) -> None:
        """The last call was a wait. Counts start again, but the time runs on."""
        self.begin_stretch()
        self.old_calls -= 1
        self.waiting_since = since

    def add_call(self, call: int, capacity: int) -> int:
        """Returns how often the call has been made in this stretch, this time included."""
        calls = self.calls
        entry = calls.pop(call, None)
        if entry is None:
            self.start_afresh()
            calls[call] = (self.stretch, 1, None, None)
            while len(calls) > capacity:
                del calls[next(iter(calls))]
            return 1
        stretch, count, exact, gist = entry
        count = count + 1 if stretch == self.stretch else 1
        calls[call] = (self.stretch, count, exact, gist)
        self.stale += 1
        self.old_calls += 1
        return count

    def take_back(self, call: int) -> None:
        if (entry := self.calls.get(call)) and entry[0] == self.stretch:
            self.calls[call] = (self.stretch, max(0, entry[1] - 1), *entry[2:])
            self.stale, self.old_calls = max(0, self.stale - 1), max(0, self.old_calls - 1)

    def add_result(self, call: int, text: str, digest: str | None) -> None:
        """`digest` stands for the whole result, of which `text` may be only the start."""
        if (entry := self.calls.get(call)) is None:
            return
        stretch, count, old_exact, old_gist = entry
        exact = checksum(digest or text) & _RESULT_BITS
        if old_exact is None:
            self.calls[call] = (stretch, count, exact, None)
            self.kept_call, self.kept_text = call, text if len(text) <= _MAX_KEPT_TEXT else None
        elif exact != old_exact:
            if old_gist is None and self.kept_call == call and self.kept_text is not None:
                old_gist = _gist(without_noise(self.kept_text)) if self.kept_text else old_exact
            quiet = without_noise(text)
            gist = _gist(quiet) if text else exact
            if old_gist is None and NOISE in quiet:
                # The first result is gone, so there is no telling whether more than noise has changed.
                count, self.stale = 1, 0
            elif gist != old_gist and self._is_new(call, old_exact, old_gist, exact, gist):
                self.begin_stretch()
                stretch, count = self.stretch, 1
            elif digest and text and (len(text) >= _WHOLE_BELOW or NOISE not in quiet):
                # The change is in a part that was not recorded. It is no proof of progress, nor of a repeat.
                count = 1
            self.calls[call] = (stretch, count, exact, gist)

    def made_since(self, stretch: int, times: int = 1) -> list[int]:
        return [call for call, entry in self.calls.items() if entry[0] >= stretch and entry[1] >= times]

    def _is_new(self, call: int, old_exact: int, old_gist: int | None, exact: int, gist: int) -> bool:
        former, replaced = self.former, call ^ (old_exact if old_gist is None else old_gist)
        if replaced not in former:
            self.former = (*former[1 - _MAX_FORMER :], replaced)
        return call ^ gist not in former and call ^ exact not in former


def _gist(quiet: str) -> int:
    return checksum(quiet) & _RESULT_BITS
