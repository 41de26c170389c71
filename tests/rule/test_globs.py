import pytest
from pydantic import TypeAdapter

from killcord.rule import Globs, matcher


@pytest.mark.parametrize(
    ("glob", "text", "matches"),
    [
        ("a*z", "a/b\nz", True),
        ("a", "a\n", False),
        ("a.c", "abc", False),
        ("a?c", "ABC", True),
        ("[!a]", "b", True),
        ("a[*]", "ab", False),
        ("a|b", "a", False),
    ],
)
def test_a_glob_matches_the_whole_text(glob, text, matches):
    assert bool(matcher([glob])(text)) == matches


def test_no_globs_match_nothing():
    assert not matcher([])("")


def test_case_can_matter():
    assert not matcher(["billing"], ignore_case=False)("Billing")


def test_one_pattern_or_a_number_stands_for_a_list_of_text():
    read = TypeAdapter(Globs).validate_python
    assert (read("a*"), read([22, True])) == (("a*",), ("22", "true"))
