"""YAML that remembers on which line each value stood."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import yaml

from killcord.errors import KillcordError

MAX_BYTES: Final = 700_000  # a policy travels as one record
_MAX_NODES: Final = 100_000
_MAX_DEPTH: Final = 20

Place = tuple[str | int, ...]


class PolicyError(KillcordError):
    """A mistake in a policy, with its file and line."""


class YamlFile:
    """
    >>> file = YamlFile("rules:\\n  calls: {max: 50}\\n", "killcord.yaml")
    >>> file.data, file.where(("rules", "calls", "per"))
    ({'rules': {'calls': {'max': 50}}}, 'killcord.yaml:2')
    """

    def __init__(self, content: bytes | str, name: str) -> None:
        self.name = name
        self.lines: dict[Place, int] = {(): 1}
        self._nodes = self._characters = 0
        if len(content) > MAX_BYTES:
            raise PolicyError(f"{name}: the file is over the limit of {MAX_BYTES:,} bytes")
        try:
            self._check_depth(content)
            loader = yaml.SafeLoader(content)
            root = loader.get_single_node()
            if root is not None:
                self._index(root, ())
            self.data: Any = root and loader.construct_document(root)  # type: ignore[no-untyped-call]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = "; put a value that starts with * in quotes" if "alias" in f"{error.context}{error.problem}" else ""
            raise PolicyError(f"{name}:{line}: not valid YAML: {error.problem}{hint}") from None
        except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # PyYAML's scalars raise all four
            raise PolicyError(f"{name}: not valid YAML in UTF-8: {str(error).splitlines()[0]}") from None

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        try:
            with path.open("rb") as file:
                return cls(file.read(MAX_BYTES + 1), str(path))
        except OSError as error:
            raise PolicyError(f"cannot read {path}: {error.strerror}") from None

    def where(self, place: Sequence[str | int]) -> str:
        """The file and line of a value, or of the nearest thing that encloses it."""
        known = tuple(place)
        while known not in self.lines:
            known = known[:-1]
        return f"{self.name}:{self.lines[known]}"

    def _check_depth(self, content: bytes | str) -> None:
        depth = 0
        for event in yaml.parse(content, Loader=yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise PolicyError(f"{self.name}:{event.start_mark.line + 1}: nested over {_MAX_DEPTH} levels deep")

    def _index(self, node: yaml.Node, place: Place) -> None:
        """An alias is visited each time it is used, so that the bounds hold for the expanded document."""
        self._nodes += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._nodes > _MAX_NODES or self._characters > MAX_BYTES or len(place) > _MAX_DEPTH:
            raise PolicyError(f"{self.where(place)}: the file is too large once its aliases are expanded")
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[*place, index] = item.start_mark.line + 1
                self._index(item, (*place, index))
        elif isinstance(node, yaml.MappingNode):
            for key, item in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise PolicyError(f"{self.name}:{line}: a key must be a plain name")
                if (*place, key.value) in self.lines:
                    raise PolicyError(f"{self.name}:{line}: {key.value} appears twice, and one would be ignored")
                self.lines[*place, key.value] = line
                self._index(item, (*place, key.value))
