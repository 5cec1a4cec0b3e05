import os
from contextlib import AsyncExitStack

import pytest

from tests.support import clouds


@pytest.fixture(autouse=True)
def dummy_credentials(monkeypatch):
    """Cloud SDKs, in the tests and in the proxy, find only these."""
    for name in [*os.environ]:
        if name.startswith(("AWS_", "ANTHROPIC_", "GOOGLE_", "AZURE_", "CLAUDE_")):
            monkeypatch.delenv(name)
    for name, value in (clouds.ISOLATED | clouds.AWS_KEYS).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TICKETS", "proxy-key-for-callers")


@pytest.fixture
async def cloud(upstream):
    """Start a stand-in of this class, in front of `upstream`."""
    async with AsyncExitStack() as stack:
        yield lambda kind: stack.enter_async_context(kind(upstream))


@pytest.fixture
async def bedrock(cloud):
    return await cloud(clouds.Bedrock)
