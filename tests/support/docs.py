"""The manual's pages and their examples."""

import re

from support.needs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page, language):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    found = [body for kind, body in blocks if kind == language]
    assert found, f"{page} has no {language} example"
    return found
