"""The decoys that a supervisor plants."""

from killcord.detectors.canary import Canary
from killcord.policy import Policy


def environment_of(policy: Policy, agent: str) -> dict[str, str]:
    """The variables to give an agent's process. It takes the whole policy, as the guards' copy has no canaries.

    >>> from killcord.policy import parse_policy
    >>> policy = parse_policy('''
    ... rules:
    ...   bait: {kind: canary, agents: billing, decoys: {key: {env: {BACKUP_TOKEN: tq7Xw2LmZ9rKd4Vb}}}}
    ... ''')
    >>> environment_of(policy, "billing"), environment_of(policy, "search")
    ({'BACKUP_TOKEN': 'tq7Xw2LmZ9rKd4Vb'}, {})
    """
    rules = (rule for rule in policy.rules.values() if isinstance(rule, Canary) and rule.covers(agent))
    return {name: value for rule in rules for decoy in rule.decoys.values() for name, value in decoy.env.items()}
