import os
import sys
from pathlib import Path

import pytest

# `python -m pytest` puts the root on the path, where `limits` and `streams` would import under the wrong names.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parents[1]]


@pytest.fixture(autouse=True)
def private_environment(tmp_path_factory, monkeypatch):
    """No test sees the user's own keys, settings or deployment."""
    for name in [name for name in os.environ if name.startswith("KILLCORD_")]:
        monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("KILLCORD_HOME", str(folder / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
