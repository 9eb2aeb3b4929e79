"""`read`, which processes of format 1 call, and `read_packed` describe the same batch or gap."""

import struct

import pytest
from durable_support import expire_messages, publish_series

from asyncpg_resilient.durable._batch import READ_SQL

FORMAT_1_READ_SQL = f"CALL resilient.read($1, $2{', NULL' * 6})"


@pytest.mark.parametrize(
    ("after", "reached", "gap", "payloads"),
    [
        (1, 2, "pruned", None),
        (2, 4, None, ["3", "4"]),
        (3, 4, None, ["4"]),
        (4, 4, None, None),
        (5, 4, "failover", None),
    ],
)
async def test_read_in_both_formats_returns_same_result(admin, after, reached, gap, payloads):
    """Four messages are published, and two are pruned. `after` and `reached` are ordinals."""
    await publish_series(admin, 4)
    offset = (await admin.fetchrow(FORMAT_1_READ_SQL, "c", 0))["ids"][0] - 1
    await expire_messages(admin, "1", "2")
    await admin.execute("CALL resilient.prune()")

    arrays = await admin.fetchrow(FORMAT_1_READ_SQL, "c", offset + after)
    packed = await admin.fetchrow(READ_SQL, "c", offset + after)

    assert tuple(arrays)[:3] == tuple(packed)[:3] == (offset + reached, gap is not None, gap)
    assert arrays["payloads"] == payloads
    assert packed["packed_payloads"] == (payloads and "\0".join(payloads).encode())
    headers = struct.iter_unpack("!qq", packed["packed_headers"] or b"")
    assert [message_id for message_id, _ in headers] == (arrays["ids"] or [])
