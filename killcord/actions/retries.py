"""Trying again, for the errors where that can help."""

import functools
import inspect
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, ParamSpec, TypeVar, cast

import tenacity

from killcord import Refused
from killcord.actions import faults
from killcord.actions.modes import Awaiting, Blocking, Mode
from killcord.errors import KillcordError

MAX_ATTEMPTS: Final = 100

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class Retry:
    """How an action retries, and a decorator for any function, sync or async.

        wait after attempt n = max(Retry-After, min(max_delay, delay * backoff ** (n - 1))) * (1 + jitter * random)

    >>> answers = [ConnectionResetError(), TimeoutError(), "pong"]
    >>> @Retry(delay=0)
    ... def ping():
    ...     if isinstance(answer := answers.pop(0), Exception):
    ...         raise answer
    ...     return answer
    >>> ping()
    'pong'

    Put it above `@guard.tool`, so that the guard sees each attempt.
    """

    attempts: int = 3
    delay: float = 0.5
    backoff: float = 2.0
    jitter: float = 0.5
    max_delay: float = 60.0
    """A server that asks for longer gets no retry at all, rather than an early one."""
    on: Callable[[BaseException], bool] = faults.is_transient
    """Which errors to retry. `Refused` and `Killed` never are, whatever this says."""

    def __post_init__(self) -> None:
        if not isinstance(self.attempts, int) or not 1 <= self.attempts <= MAX_ATTEMPTS:
            raise KillcordError(f"attempts must be a whole number from 1 to {MAX_ATTEMPTS}")
        if not all(0 <= number < math.inf for number in (self.delay, self.jitter, self.max_delay, self.backoff - 1)):
            raise KillcordError("delay, jitter and max_delay must be 0 or more, and backoff 1 or more")

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        async def attempt(mode: Mode, args: Any, kwargs: Any) -> Any:
            result = await mode.call(function, *args, **kwargs)
            return faults.checked(result) if faults.status_of(result) in faults.TRANSIENT_STATUSES else result

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            mode = Awaiting()
            return await self.run(mode, lambda: attempt(mode, args, kwargs))

        def blocking(*args: Any, **kwargs: Any) -> Any:
            with Blocking() as mode:
                return mode.run(self.run(mode, lambda: attempt(mode, args, kwargs)))

        wrapper = awaiting if inspect.iscoroutinefunction(function) else blocking
        return cast("Callable[_Parameters, _Result]", functools.wraps(function)(wrapper))

    async def run(self, mode: Mode, attempt: Callable[[], Awaitable[_Result]]) -> _Result:
        """The first result, or else the last error."""

        async def once() -> _Result:
            return await attempt()

        return await tenacity.AsyncRetrying(
            sleep=mode.sleep,
            stop=tenacity.stop_after_attempt(self.attempts),
            retry=tenacity.retry_if_exception(self._is_worth_retrying),
            wait=self._wait,
            reraise=True,
        )(once)

    def _is_worth_retrying(self, error: BaseException) -> bool:
        if not isinstance(error, Exception) or isinstance(error, Refused | KillcordError):
            return False
        return self.on(error) and faults.retry_after(error) <= self.max_delay

    def _wait(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        backoff = tenacity.wait_exponential(multiplier=self.delay, exp_base=self.backoff, max=self.max_delay)(state)
        return max(backoff, faults.retry_after(error) if error else 0) * random.uniform(1, 1 + self.jitter)


retry: Final = Retry()
"""The decorator with its defaults."""
