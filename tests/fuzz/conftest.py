import pytest

from proxy.core.history import digests, old_keys, records
from proxy.core.history.digests import Memo


@pytest.fixture(autouse=True)
def empty_memos(monkeypatch):
    """What was worked out under a planted fault must not outlast it, nor hide the next."""
    monkeypatch.setattr(digests, "_PROMPTS", Memo(100))
    monkeypatch.setattr(digests, "_EXCHANGES", Memo(100))
    monkeypatch.setattr(old_keys, "_OLD_KEYS", Memo(100))
    records.forget_decoded()
    yield
    records.forget_decoded()
