"""A fixture for the conftest of any folder whose tests each make a sandbox."""

from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture(scope="module")
def tidy_later():
    """Closing a sandbox is mostly waiting for its threads, which the next test need not do."""
    closing = []
    with ThreadPoolExecutor(4) as pool:
        yield lambda sandbox: closing.append(pool.submit(sandbox.close))
    for future in closing:
        future.result()
