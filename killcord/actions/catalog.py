"""Finding declarations by name. Agents can write to the ledger, so it never says what to import."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from killcord.actions.declaration import Action, Compensate
from killcord.actions.job import describe
from killcord.errors import KillcordError


def by_name(actions: Iterable[Action]) -> dict[str, Action]:
    """These actions, and those that compensate them."""
    named: dict[str, Action] = {}
    waiting = list(actions)
    while waiting:
        action = waiting.pop()
        if not isinstance(action, Action):
            raise KillcordError(f"{getattr(action, '__name__', action)} is not an action; declare it with @action")
        if named.setdefault(action.name, action) is not action:
            raise KillcordError(f"two actions are called {action.name!r}; give one a name= of its own")
        if isinstance(action.undo, Compensate) and action.undo.action:
            waiting.append(action.undo.action)
    return named


def load_app(app: str) -> ModuleType:
    """A module by its name, as `python -m` would find it from here, or by its file."""
    folder, name = (Path(app).parent, Path(app).stem) if app.endswith(".py") else (Path(), app)
    if app.endswith(".py") and not Path(app).is_file():
        raise KillcordError(f"there is no file {app}")
    if str(folder.absolute()) not in sys.path:
        sys.path.insert(0, str(folder.absolute()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise KillcordError(f"cannot import {app}: {describe(error)}") from error


def declared_in(apps: Iterable[str]) -> dict[str, Action]:
    found = []
    for app in apps:
        actions = [value for value in vars(load_app(app)).values() if isinstance(value, Action)]
        if not actions:
            raise KillcordError(f"{app} declares no action at its top level")
        found += actions
    return by_name(found)
