"""Every kind of rule. A new kind is one file and one line here."""

from typing import Any, Final

from killcord.detectors.canary import Canary
from killcord.detectors.cusum import Cusum
from killcord.detectors.ewma import Ewma
from killcord.detectors.failures import Failures
from killcord.detectors.repeat import Repeat
from killcord.detectors.spawn import Spawn
from killcord.detectors.taint import Taint
from killcord.limits.deny import Deny
from killcord.limits.limit import Limit
from killcord.rule import Rule

_RULES: Final[list[type[Rule[Any]]]] = [
    Limit,
    Deny,
    Ewma,
    Cusum,
    Repeat,
    Failures,
    Spawn,
    Taint,
    Canary,
]

KINDS: Final = {rule.kind: rule for rule in _RULES}
