"""Per-user records."""

import pytest

from mcpguard import Principal
from mcpguard.stores import MemoryStore
from mcpguard.stores.user_records import QuotaExceeded, UserRecords


async def test_update_with_persistent_conflict_raises_quota_exceeded(monkeypatch):
    async def report_conflict(*_):
        return False

    records = MemoryStore().get_record_table("nonces", 10)
    monkeypatch.setattr(records, "compare_and_swap", report_conflict)
    with pytest.raises(QuotaExceeded):
        await UserRecords(records, 60).update(Principal(issuer="keys", subject="alice"), lambda old: b"nonce")
