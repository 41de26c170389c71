"""The manual's policies load, and its tables say what the code does."""

import dataclasses
import re
import textwrap

import pytest
import yaml
from pydantic import BaseModel

from killcord.policy import Policy, parse_policy, preset_names
from killcord.policy.kinds import KINDS
from killcord.rule import Rule
from support.needs import ROOT

FENCE = re.compile(r"^ *```ya?ml\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
POLICY_KEY = re.compile(rf"^(?:extends|{'|'.join(Policy.model_fields)}):|\bkind: (?:{'|'.join(KINDS)})\b", re.MULTILINE)
"""Other YAML, such as a Kubernetes manifest, has none of these."""
REFERENCE = (ROOT / "docs/policy.md").read_text()


def policy_blocks():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        text = page.read_text()
        for fence in FENCE.finditer(text):
            if POLICY_KEY.search(block := textwrap.dedent(fence[1])):
                yield pytest.param(block, id=f"{page.relative_to(ROOT)}:{text.count(chr(10), 0, fence.start()) + 1}")


def defaults_in(text):
    """The first two columns of each table of settings."""
    tables = "".join(re.findall(r"^\| Setting \|.*?\n\n", text, re.MULTILINE | re.DOTALL))
    return dict(re.findall(r"^\| `([\w.]+)` \| (.+?) \|", tables, re.MULTILINE))


@pytest.mark.parametrize("block", list(policy_blocks()))
def test_a_policy_in_the_manual_loads(block, tmp_path):
    parents = yaml.safe_load(block).get("extends", [])
    for parent in {*([parents] if isinstance(parents, str) else parents)} - set(preset_names()):
        (tmp_path / parent).write_text("rules: {}")  # a file of the reader's own
    parse_policy(block, folder=tmp_path)


def test_the_reference_has_every_setting_with_its_default():
    documented, policy, written = defaults_in(REFERENCE), Policy(), []
    for name in Policy.model_fields.keys() - {"rules"}:
        group = getattr(policy, name)
        if isinstance(group, BaseModel):
            written += [f"{name}:", *(f"  {key}: {documented[f'{name}.{key}']}" for key in type(group).model_fields)]
        else:
            written.append(f"{name}: {documented[name]}")
    assert parse_policy("\n".join(written).replace("`", "").replace(": none", ": []")) == policy


def test_the_reference_has_every_preset_and_kind():
    for name in preset_names():
        assert f"[`{name}`]" in REFERENCE
    for kind, rule in KINDS.items():
        assert re.search(rf"^\| \[?`{kind}`.* \| `{rule.then}` \| `{rule.scope}` \|$", REFERENCE, re.MULTILINE), kind


@pytest.mark.parametrize(
    ("page", "kind"),
    [("limits", "limit"), ("limits", "deny"), ("loops", "repeat"), ("loops", "failures"), ("loops", "spawn")],
)
def test_a_rules_page_has_all_its_settings(page, kind):
    section = (ROOT / f"docs/rules/{page}.md").read_text().split(f"\n## `{kind}`")[1].split("\n## ")[0]
    own, shared = ({field.name for field in dataclasses.fields(rule)} for rule in (KINDS[kind], Rule))
    assert defaults_in(section).keys() == own - shared
