"""A user's tests of a policy: short YAML files of calls, and the findings that they should make."""

from killcord.lab.policy_tests.running import CaseResult, SuiteResult, run_tests

__all__ = ["CaseResult", "SuiteResult", "run_tests"]
