"""Privacy settings that hide from the monitor what a rule needs to see. The guard's own veil is asked."""

from collections.abc import Iterator
from typing import Any

from killcord.detectors.canary import Canary
from killcord.detectors.taint import Taint
from killcord.guard.privacy import Veil
from killcord.lab.review.gaps import Gap, listed
from killcord.lab.review.reach import blocks, includes
from killcord.limits.deny import ANY_ARGUMENT, Deny
from killcord.limits.limit import Limit
from killcord.policy import Policy
from killcord.policy.model import Privacy
from killcord.rule import Rule, matcher
from killcord.traces.arguments import argument_names


def hidden_arguments(policy: Policy) -> Iterator[Gap]:
    privacy = policy.privacy
    if not (privacy.args or privacy.secrets):
        return
    veil = Veil(privacy, key=b"")
    for rule in policy.rules.values():
        if isinstance(rule, Canary):
            yield _canary(rule, privacy, veil)
        elif hidden := list(_hidden_from(rule, privacy, veil)):
            consequence, serious = _consequence(rule, policy)
            problem = f"`privacy` hides {listed(hidden)} from the rule {rule.name}: {consequence}."
            yield Gap(
                "hidden-argument", problem, "Narrow `privacy`, so that it hides only the rest.", serious, rule.name
            )


def _hidden_from(rule: Rule[Any], privacy: Privacy, veil: Veil) -> Iterator[str]:
    for name in argument_names(rule):
        if any(_hides(veil, {part: "x"}) for part in (name, *name.split("."))):
            yield f"the argument {name}"
    reads_all = isinstance(rule, Taint) and rule.when == "copied" and not rule.args
    if privacy.args and (reads_all or (isinstance(rule, Deny) and ANY_ARGUMENT in rule.args)):
        yield f"the arguments {listed(privacy.args)}"
    for globs in rule.args.values() if isinstance(rule, Deny) else ():
        for glob in globs:
            example, matches = glob.lstrip("*").replace("*", "A" * 16), matcher([glob])
            if matches(example) and not matches(veil.over(example)):
                yield f"values like {glob}"


def _consequence(rule: Rule[Any], policy: Policy) -> tuple[str, bool]:
    if isinstance(rule, Limit):
        return "the monitor cannot add it up, and objects to every call that has it", not rule.shadow
    if not blocks(rule) or policy.mode == "shadow":
        return "only the monitor applies a rule that just reports, so it never fires on that", not rule.shadow
    return "guards still apply it, but the monitor must take their word, and a replay cannot show it", False


def _canary(rule: Canary, privacy: Privacy, veil: Veil) -> Gap:
    """Guards are never told the canaries, so a decoy that is hidden from the monitor is seen by nobody."""
    fix = "Narrow `privacy`, or add a decoy that does not look like a secret: `killcord canary new row`."
    lost = [bait.name for bait in rule.baits if any(_hides(veil, value) for value in bait.values)]
    if includes(privacy.args, "*"):
        problem = f"`privacy` hides every argument, so the rule {rule.name} sees no decoy in a call."
    elif lost:
        problem = f"`privacy.secrets` hides the value of the decoy {listed(lost)}, so its theft goes unseen."
    else:
        places = [*privacy.args, *["what looks like a secret"] * privacy.secrets]
        problem = f"The rule {rule.name} cannot see a decoy in what `privacy` hides: {listed(places)}."
        return Gap("hidden-argument", problem, "Hide no argument that can carry text to the outside.", rule=rule.name)
    return Gap("hidden-argument", problem, fix, serious=True, rule=rule.name)


def _hides(veil: Veil, value: Any) -> bool:
    return bool(veil.over(value) != value)
