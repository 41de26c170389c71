"""What a file of policy tests holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator

from killcord.errors import KillcordError
from killcord.policy.mistakes import explain
from killcord.policy.yaml_file import YamlFile
from killcord.records.events import AgentName, Amount, Id, Name
from killcord.records.findings import Finding, Response
from killcord.records.times import Duration, Timestamp

MAX_EVENTS: Final = 200_000
SUFFIXES: Final = (".test.yaml", ".test.yml")

_MONDAY_MORNING: Final = 1_772_442_000.0
_ANY_STEP: Final = {"times", "every", "after", "agent", "session", "parent"}
_OWN_KEYS: Final = {
    "tool": {"args", "result", "outcome", "cost", "batch"},
    "user": set(),
    "assistant": set(),
    "calls": {"batch"},
}

CallNumber = Annotated[int, Field(ge=0, strict=True)]
Text = Annotated[str, StringConstraints(min_length=1, max_length=1000)]


class Step(BaseModel, frozen=True, extra="forbid"):
    """A call, a message or a group of steps. A group's steps take from it what they do not say themselves."""

    tool: Name | None = None
    args: Any = {}
    result: Any = None
    outcome: Literal["ok", "error"] = "ok"
    cost: Amount | None = None
    batch: Id | None = None
    user: str | None = None
    assistant: str | None = None
    calls: Annotated[list["Step"], Field(min_length=1)] | None = None
    agent: AgentName | None = None
    session: Id | None = None
    parent: Id | None = None
    times: Annotated[int, Field(ge=1, strict=True)] = 1
    every: Duration | None = None
    """The pause before each event."""
    after: Duration | None = None
    """The pause before the first, if that differs."""

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        kinds = [kind for kind in _OWN_KEYS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"a step has exactly one of: {', '.join(_OWN_KEYS)}")
        if stray := sorted(self.model_fields_set - _ANY_STEP - _OWN_KEYS[kinds[0]] - {kinds[0]}):
            raise ValueError(f"{stray[0]} means nothing beside {kinds[0]}; put it on a step that has a tool")
        if _has_bare_placeholder([self.args, self.result]):
            raise ValueError('YAML reads a bare {n} or {round} as a mapping; put it in quotes, as in "{n}"')
        return self

    @property
    def events(self) -> int:
        return self.times * (sum(step.events for step in self.calls) if self.calls else 1)


class Expectation(BaseModel, frozen=True, extra="forbid"):
    """One finding. What is left out may be anything, except that it is enforced unless `shadow` is given."""

    rule: Name
    call: CallNumber | None = None
    response: Response | None = None
    agent: AgentName | None = None
    session: Id | None = None
    tool: Name | None = None
    says: Text | None = None
    """A part of its message."""
    shadow: bool = False

    def is_met_by(self, finding: Finding) -> bool:
        wanted = self.model_dump(exclude_none=True, exclude={"says"})
        return (self.says or "") in finding.message and all(getattr(finding, key) == wanted[key] for key in wanted)

    def __str__(self) -> str:
        return ", ".join(f"{key}: {value}" for key, value in self.model_dump(exclude_defaults=True).items())


class Case(BaseModel, frozen=True, extra="forbid"):
    name: Text
    agent: AgentName | None = None
    start: Timestamp = _MONDAY_MORNING
    calls: Annotated[list[Step], Field(min_length=1)] | None = None
    trace: Text | None = None
    expect: Annotated[list[Expectation], Field(max_length=200)]
    """Every finding that is made. `[]` says that there is none."""
    refused: list[CallNumber] | None = None
    """Every call that does not run."""
    ignore: list[Name] = []
    """Rules whose findings are beside the point."""

    @model_validator(mode="after")
    def _has_calls(self) -> Self:
        if (self.calls is None) == (self.trace is None):
            raise ValueError("a test has either calls or a trace")
        if self.trace and "start" in self.model_fields_set:
            raise ValueError("a trace has its own times; leave out start")
        if (events := sum(step.events for step in self.calls or ())) > MAX_EVENTS:
            raise ValueError(f"it has {events:,} calls and messages, and the limit is {MAX_EVENTS:,}; use a trace")
        return self


class Suite(BaseModel, frozen=True, extra="forbid"):
    version: Literal[1] = 1
    policy: Text
    tests: Annotated[list[Case], Field(min_length=1)]


def _has_bare_placeholder(value: Any) -> bool:
    if isinstance(value, dict):
        return value in ({"n": None}, {"round": None}) or _has_bare_placeholder(list(value.values()))
    return isinstance(value, list) and any(map(_has_bare_placeholder, value))


def read_suite(file: YamlFile) -> Suite:
    if not isinstance(file.data, dict) or "tests" not in file.data:
        raise KillcordError(f"{file.name} has no tests; a test file has a `policy` and a list of `tests`")
    try:
        return Suite.model_validate(file.data)
    except ValidationError as error:
        place, message = explain(error, file.data, Suite)
        raise KillcordError(f"{file.where(place)}: {message}") from None


def find_suites(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the test files in it, though not those in its own folders."""
    found = []
    for path in paths:
        files = sorted(it for it in path.iterdir() if it.name.endswith(SUFFIXES)) if path.is_dir() else [path]
        if not files:
            raise KillcordError(f"{path.resolve()} has no file named *{SUFFIXES[0]}; name a test file or its folder")
        found += files
    return found
