"""Names for agents and sessions that a trace leaves unnamed."""

import re
from pathlib import PureWindowsPath
from typing import Final

from killcord.records.events import MAX_NAME

_SUFFIXES: Final = re.compile(r"(?:\.(?:jsonl?|ndjson|[ct]sv|txt|log))?(?:\.gz)?$", re.IGNORECASE)


def project_name(folder: str | None) -> str | None:
    r"""A coding agent is named after the folder in which it works.

    >>> project_name("/home/ann/shop/"), project_name(r"C:\Users\ann\shop"), project_name("/")
    ('shop', 'shop', None)
    """
    return _tidy(PureWindowsPath(folder or "").name) or None


def file_name(path: str) -> str:
    """
    >>> file_name("monday/run-7.jsonl.gz")
    'monday/run-7'
    """
    return _tidy(_SUFFIXES.sub("", path, count=1) or path)


def _tidy(name: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in name[-MAX_NAME:])
