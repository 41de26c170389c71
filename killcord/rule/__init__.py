"""What every rule is: settings, state, and a step for each event."""

from killcord.rule.globs import Globs, matcher
from killcord.rule.rule import EVERY_CALL, Attempt, Hit, Rule, Scope

__all__ = ["EVERY_CALL", "Attempt", "Globs", "Hit", "Rule", "Scope", "matcher"]
