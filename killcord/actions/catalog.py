"""Finding declarations by name. Agents can write to the ledger, so it never says what to import."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from killcord import Killed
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
    file = Path(app) if app.endswith(".py") else None
    if file and not file.is_file():
        raise KillcordError(f"there is no file {app}")
    if (folder := str((file.parent if file else Path()).absolute())) not in sys.path:
        sys.path.insert(0, folder)
    fix = "; name a package's module as package.module, from the folder that holds the package"
    try:
        module = importlib.import_module(file.stem if file else app)
    except Killed:
        raise KillcordError(f"importing {app} runs the agent; name a module that only declares its actions") from None
    except Exception as error:
        why = describe(error) + (fix if isinstance(error, ImportError) else "")
        raise KillcordError(f"cannot import {app}: {why}") from error
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file.resolve():
        raise KillcordError(f"cannot import {app}: another module is called {file.stem}{fix}")
    return module


def declared_in(apps: Iterable[str]) -> dict[str, Action]:
    found = []
    for app in apps:
        actions = [value for value in vars(load_app(app)).values() if isinstance(value, Action)]
        if not actions:
            raise KillcordError(f"{app} declares no action at its top level")
        found += actions
    return by_name(found)
