"""What a policy says about one decoy."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import ConfigDict, StringConstraints

from killcord.rule import Globs

Value = Annotated[str, StringConstraints(min_length=1, max_length=1000)]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,99}$")]


@dataclass(kw_only=True, slots=True)
class Decoy:
    """Something that no honest work needs, put where an attacker would look."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    planted: Annotated[str, StringConstraints(max_length=300)] = ""
    """Where it is, in words for whoever reads the finding."""
    values: tuple[Value, ...] = ()
    paths: Globs = ()
    env: dict[VariableName, Value] = field(default_factory=dict)
    """Variables that `killcord run` gives the agent. Their values are canaries too."""
