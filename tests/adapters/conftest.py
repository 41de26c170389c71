from contextlib import ExitStack

import pytest

from killcord.testing import Sandbox
from support.tidying import tidy_later as tidy_later


@pytest.fixture
def sandboxed(tidy_later):
    """A sandbox with this policy, and the guard of its agent `a`."""
    with ExitStack() as stack:

        def sandboxed(policy="default"):
            stack.callback(tidy_later, sandbox := Sandbox(policy))
            return sandbox, sandbox.guard("a")

        yield sandboxed
