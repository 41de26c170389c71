"""Shell-style patterns. The policy takes no regular expressions, so no pattern can backtrack on hostile text."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, StringConstraints


def _as_list(value: Any) -> Any:
    """One pattern may stand alone, and YAML reads an unquoted 22 or true as something other than text."""
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item).lower() if isinstance(item, int | float) else item for item in items]


Globs = Annotated[
    tuple[Annotated[str, StringConstraints(min_length=1, max_length=1000)], ...], BeforeValidator(_as_list)
]


def matcher(globs: Iterable[str], *, ignore_case: bool = True) -> Callable[[str], object]:
    """A test for whether a whole text matches any of the globs. `*` also matches `/` and line ends.

    >>> matches = matcher(["browser.*", "fetch"])
    >>> bool(matches("Browser.open")), bool(matches("prefetch"))
    (True, False)
    """
    pattern = "|".join(map(fnmatch.translate, globs)) or "(?!)"
    return re.compile(pattern, re.IGNORECASE if ignore_case else 0).match
