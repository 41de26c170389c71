"""Adding to a YAML document without touching a character that is already there."""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import yaml


def splice(text: str, place: Sequence[str], entries: dict[str, Any]) -> str:
    """Add entries to the mapping at `place`, which is made if need be. Check the result: YAML has many corners.

    >>> text = "rules:  # ours\\n  # never bends\\n  calls: {max: 50}\\n"
    >>> print(splice(text, ["rules", "bait"], {"kind": "canary"}), end="")
    rules:  # ours
      bait:
        kind: canary
      # never bends
      calls: {max: 50}
    """
    node, key, rest = yaml.compose(text, Loader=yaml.SafeLoader), None, list(place)
    while rest and isinstance(node, yaml.MappingNode):
        pair = next((pair for pair in node.value if pair[0].value == rest[0]), None)
        if pair is None:
            break
        (key, node), rest = pair, rest[1:]
    for name in reversed(rest):
        entries = {name: entries}

    if isinstance(node, yaml.MappingNode) and node.flow_style:
        if node.value or key is None or not _is_last_on_its_line(text, node):
            inside = text.index("{", node.start_mark.index) + 1
            return text[:inside] + json.dumps(entries)[1:-1] + ", " * bool(node.value) + text[inside:]
    elif isinstance(node, yaml.MappingNode):
        # Straight after its own key, an entry parts no other from the comment above it.
        after = key.end_mark.index if key else node.end_mark.index - 1
        return _insert_lines(text, after, node.value[0][0].start_mark.column, entries)
    assert key is not None, "a policy is a mapping"
    assert node is not None
    emptied = text[: node.start_mark.index].rstrip(" ") + text[node.end_mark.index :]
    return _insert_lines(emptied, key.end_mark.index, key.start_mark.column + 2, entries)


def _is_last_on_its_line(text: str, node: yaml.Node) -> bool:
    """And not inside braces, where lines cannot be added."""
    before = text[: node.start_mark.index]
    ends_the_line = re.match(r" *(#.*)?\r?(\n|$)", text[node.end_mark.index :]) is not None
    return ends_the_line and before.count("{") == before.count("}")


def _insert_lines(text: str, after: int, indent: int, entries: dict[str, Any]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    lines = textwrap.indent(yaml.safe_dump(entries, sort_keys=False, width=1000), " " * indent).replace("\n", newline)
    if "\n" not in text[after:] and not text.endswith("\n"):
        text += newline
    end = text.find("\n", after) + 1 or len(text)
    return text[:end] + lines + text[end:]
