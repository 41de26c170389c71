"""Checking where a command is to write, before work that can take minutes."""

from pathlib import Path

from killcord.errors import KillcordError


def check_output(option: str, path: Path, endings: tuple[str, ...]) -> None:
    """The ending keeps a slip such as `--report calls.jsonl` from replacing a trace or a policy."""
    if not path.name.lower().endswith(endings):
        raise KillcordError(f"{option} takes a file whose name ends in {endings[0]}, not {path}")
    if not path.parent.is_dir():
        raise KillcordError(f"there is no folder {path.parent} to write {path.name} in")
    if path.is_dir():
        raise KillcordError(f"{path} is a folder; give {option} the name of a file")
