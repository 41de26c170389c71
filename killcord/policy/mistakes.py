"""A validation error, put the way that the policy's author needs it."""

import dataclasses
import difflib
import re
from collections.abc import Iterable
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from killcord.policy.kinds import KINDS
from killcord.policy.model import Policy
from killcord.policy.yaml_file import Place
from killcord.records.payloads import shorten


def suggest(word: object, names: Iterable[str]) -> str:
    """
    >>> suggest("limt", ["limit", "deny"]), suggest("zzz", ["limit", "deny"])
    ('did you mean limit?', 'use one of: limit, deny')
    """
    names = list(names)
    close = difflib.get_close_matches(str(word).lower()[:100], names, n=1, cutoff=0.5)
    return f"did you mean {close[0]}?" if close else f"use one of: {', '.join(names)}"


def explain(error: ValidationError, document: dict[str, Any], model: type[BaseModel] = Policy) -> tuple[Place, str]:
    """Where the first mistake is in a document that `model` refused, and what to do about it."""
    unknown = ("extra_forbidden", "unexpected_keyword_argument")
    # A misspelt key also shows as a missing one, and the spelling is the thing to fix.
    problem = min(error.errors(include_url=False), key=lambda problem: problem["type"] not in unknown)
    place, given = problem["loc"], problem["input"]
    path = ".".join(shorten(str(step), 100) for step in place if step != "[key]")
    if problem["type"] in unknown:
        keys = _keys_beside(place, document) if model is Policy else _keys_under(model, place[:-1])
        return place, f"unknown key {path}; {suggest(place[-1], keys)}"
    if problem["type"] == "missing":
        return place, f"{path} is missing"
    if problem["type"] in ("model_type", "dict_type", "dataclass_type"):
        return place, f"{path} takes a mapping of names to values, not {'nothing' if given is None else given!s:.60}"
    if problem["type"] in ("int_type", "float_type") and isinstance(given, str):
        return place, f"{path} is the text {given!r:.60}; write a number, without quotes, commas or units"
    if problem["type"] == "literal_error" and (choices := re.findall(r"'([^']+)'", problem["ctx"]["expected"])):
        return place, f"{path} cannot be {given!r:.60}; {suggest(given, choices)}"
    if len(place) == 2 and place[0] == "rules" and isinstance(given, dict):
        kind = given.get("kind")
        if isinstance(kind, str) and kind not in KINDS:
            return (*place, "kind"), f"{path} has the unknown kind {kind!r:.60}; {suggest(kind, KINDS)}"
    return place, f"{path}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")


def _keys_beside(place: Place, document: dict[str, Any]) -> list[str]:
    if len(place) == 1:
        return ["extends", *Policy.model_fields]
    owner, steps = Policy, place[:-1]
    if place[0] == "rules":
        owner, steps = KINDS[document["rules"][place[1]]["kind"]], place[2:-1]  # type: ignore[assignment]
    return [name for name in _keys_under(owner, steps) if name != "name" or len(place) != 3]


def _keys_under(owner: type, steps: Place) -> list[str]:
    fields = _fields(owner)
    for step in steps:
        if step in fields:
            fields = _fields(fields[str(step)])
    return list(fields)


def _fields(annotation: Any) -> dict[str, Any]:
    """The fields of the model or dataclass inside an annotation."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {name: field.annotation for name, field in annotation.model_fields.items()}
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return {field.name: field.type for field in dataclasses.fields(annotation)}
    return next(filter(None, map(_fields, get_args(annotation))), {})
