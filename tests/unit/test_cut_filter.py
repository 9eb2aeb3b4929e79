"""The bytes that pass a `cut_at` rule do not depend on how the stream is split into reads."""

import itertools
import random

import pytest

from asyncpg_resilient.testing._cut import Cut, CutFilter, CutRule


def encode_message(message_type, body=b""):
    return message_type + (len(body) + 4).to_bytes(4) + body


STARTUP = b"\0\0\0\x08\0\3\0\0"
READY = encode_message(b"Z", b"I")
LOGIN_RESPONSE = encode_message(b"R", bytes(4)) + READY
SYNC = encode_message(b"S")
REQUESTS = [
    encode_message(b"P", b"\0statement %d\0\0\0" % number)
    + encode_message(b"B", bytes(8) + SYNC)
    + encode_message(b"E", bytes(5))
    + SYNC
    for number in range(3)
]
# The row imitates ReadyForQuery, and the notice belongs to no statement.
UP_TO_ROW = b"".join(map(encode_message, (b"1", b"2", b"N"))) + encode_message(b"D", READY)
RESPONSE = UP_TO_ROW + encode_message(b"C", b"SELECT 1\0") + READY


def split_randomly(data, rng):
    offsets = sorted(rng.sample(range(len(data)), rng.choice((0, 3, len(data)))))
    return [data[start:end] for start, end in itertools.pairwise([0, *offsets, len(data)])]


@pytest.mark.parametrize(
    ("from_client", "message_type", "when", "expected_sent", "expected_received"),
    [
        (True, b"P", "before", REQUESTS[0], RESPONSE),
        (True, b"S", "before", REQUESTS[0] + REQUESTS[1].removesuffix(SYNC), RESPONSE),
        (True, b"E", "after", REQUESTS[0] + REQUESTS[1], RESPONSE),
        (True, b"B", "answered", REQUESTS[0] + REQUESTS[1], RESPONSE),
        (False, b"D", "after", b"".join(REQUESTS), RESPONSE + UP_TO_ROW),
        (False, b"C", "before", b"".join(REQUESTS), RESPONSE + UP_TO_ROW),
        (False, b"Z", "after", b"".join(REQUESTS), RESPONSE * 2),
    ],
    ids=lambda value: "" if isinstance(value, bytes) and len(value) > 1 else None,
)
def test_filter_passes_same_bytes_for_any_split(
    from_client, message_type, when, expected_sent, expected_received
):
    rng = random.Random(1)
    for _ in range(50):
        cut_filter = CutFilter()
        rule = CutRule(
            from_client=from_client,
            message_type=message_type,
            containing=b"statement 1",
            when=when,
            by="reset",
            skip=0,
            times=1,
            then=None,
            cut=Cut(),
        )
        chunks = split_randomly(STARTUP + b"".join(REQUESTS), rng)
        sent = b"".join(cut_filter.filter_client_data(chunk, [rule]) for chunk in chunks)
        assert sent == STARTUP + expected_sent
        assert cut_filter.triggered_rule is None

        responses = RESPONSE * sum(request in sent for request in REQUESTS)
        chunks = split_randomly(LOGIN_RESPONSE + responses, rng)
        received = b"".join(cut_filter.filter_server_data(chunk, [rule]) for chunk in chunks)
        assert received == LOGIN_RESPONSE + expected_received
        assert cut_filter.triggered_rule is rule
