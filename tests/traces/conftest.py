import json

import pytest

from killcord.traces import read_events


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or records as JSON Lines."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def read(warnings):
    return lambda *paths, **options: list(read_events(paths, warn=warnings.append, **options))
