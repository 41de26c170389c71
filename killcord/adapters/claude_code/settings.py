"""The hook's entries in a Claude Code settings file. Everything else in the file is the user's, and is kept."""

import json
import os
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from killcord.adapters.claude_code.client import TIMEOUT
from killcord.adapters.claude_code.hook import ASKING, EVENTS, Json, Setup
from killcord.adapters.claude_code.launch import PYTHON, START_WAIT
from killcord.errors import KillcordError

_MODULE: Final = "killcord.adapters.claude_code"
_INDENT: Final = re.compile(r"^[ \t]+(?=\")", re.MULTILINE)


def user_settings() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude") / "settings.json"


def project_settings(folder: Path) -> Path:
    """The file that stays out of version control, since the command names this machine's Python."""
    return folder / ".claude" / "settings.local.json"


def entry(event: str, setup: Setup) -> Json:
    command = shlex.join([*PYTHON, _MODULE, event, *setup.arguments()])
    # Claude Code waits longer than the hook, which then gets to say what is wrong.
    timeout = START_WAIT + TIMEOUT + 10
    if event != ASKING:
        return {"type": "command", "command": f"{command} || exit 1", "timeout": timeout}
    # Only exit status 2 blocks, and releases before 2.1.295 know no onFailure.
    timeout += round(setup.hold_wait)
    return {"type": "command", "command": f"{command} || exit 2", "timeout": timeout, "onFailure": "block"}


class Settings:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
            self._document = json.loads(self._text.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise KillcordError(f"{path} is not JSON in UTF-8 ({error}); mend it, and try again") from None
        if not _is_sound(self._document):
            raise KillcordError(f"{path} does not list its hooks as Claude Code does; mend it, and try again")

    @property
    def has_hook(self) -> bool:
        return bool(self._commands())

    @property
    def monitor(self) -> tuple[str, Path] | None:
        """The address and the home of the monitor that the installed hook starts."""
        for command in self._commands():
            with suppress(ValueError, KeyError):  # the user may have edited it
                options = dict(word.split("=", 1) for word in shlex.split(command) if word.startswith("--"))
                return options["--url"], Path(options["--home"])
        return None

    @property
    def disables_hooks(self) -> bool:
        return self._document.get("disableAllHooks") is True

    def add(self, setup: Setup) -> None:
        hooks = self._document.setdefault("hooks", {})
        for event in EVENTS:
            hooks[event] = [*_without_ours(hooks.get(event, [])), {"hooks": [entry(event, setup)]}]

    def remove(self) -> None:
        """What only the hook filled goes with it."""
        hooks = self._document["hooks"]
        for event, groups in list(hooks.items()):
            hooks[event] = _without_ours(groups)
            if groups and not hooks[event]:
                del hooks[event]
        if not hooks:
            del self._document["hooks"]

    def save(self) -> None:
        """At one stroke, since a running Claude Code reads the file again. A link to it stays a link."""
        indent = _INDENT.search(self._text)
        text = json.dumps(self._document, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
        target = self.path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.touch(0o600)
            draft.write_text(text, "utf-8", "backslashreplace", newline="\r\n" if "\r\n" in self._text else "\n")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _commands(self) -> list[str]:
        groups = (group for groups in self._document.get("hooks", {}).values() for group in groups)
        return [str(hook["command"]) for group in groups for hook in group.get("hooks", []) if _is_ours(hook)]


def _is_sound(document: Any) -> bool:
    hooks = document.get("hooks", {}) if isinstance(document, dict) else None
    return isinstance(hooks, dict) and all(
        _are_objects(groups) and all(_are_objects(group.get("hooks", [])) for group in groups)
        for groups in hooks.values()
    )


def _are_objects(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) for item in items)


def _is_ours(hook: Json) -> bool:
    return f" -m {_MODULE} " in str(hook.get("command"))


def _without_ours(groups: list[Json]) -> list[Json]:
    kept = []
    for group in groups:
        hooks = group.get("hooks", [])
        others = [hook for hook in hooks if not _is_ours(hook)]
        if others == hooks:
            kept.append(group)
        elif others:
            kept.append(group | {"hooks": others})
    return kept
