"""WAL positions, consistency tokens and the computation of lag."""

import pytest

from asyncpg_resilient.replicas._position import (
    FlushHistory,
    WalPosition,
    create_position,
    get_record_end,
    parse_token,
)

PAGE_SIZE, SEGMENT_SIZE = 8192, 2**24


@pytest.mark.parametrize("system_identifier", [0, 7_300_000_000_000_000_000, -1])
def test_token_round_trip_preserves_position(system_identifier):
    position = create_position(system_identifier, 2**32 - 1, 2**64 - 1)
    assert parse_token(position.format_token()) == position


@pytest.mark.parametrize(
    "token", ["", "1-1", "1-1-1-1", "1-1-1\n", "1-1-+1", "1-1-1_0", "1-1-\u0661", "1-1-" + "f" * 17]
)
def test_parse_token_with_malformed_text_raises_value_error(token):
    with pytest.raises(ValueError, match="after must be"):
        parse_token(token)


def test_has_reached_requires_same_cluster_and_timeline():
    required = WalPosition(1, 2, 100)
    positions = [(1, 2, 100), (1, 2, 99), (1, 1, 200), (1, 3, 200), (2, 2, 200)]
    assert [WalPosition(*p).has_reached(required) for p in positions] == [True] + [False] * 4


@pytest.mark.parametrize(
    ("insert_lsn", "alignment", "expected"),
    [
        (PAGE_SIZE + 24, 8, PAGE_SIZE),
        (PAGE_SIZE + 32, 8, PAGE_SIZE + 32),
        (PAGE_SIZE + 40, 8, PAGE_SIZE + 40),
        (SEGMENT_SIZE + 40, 8, SEGMENT_SIZE),
        (PAGE_SIZE + 20, 4, PAGE_SIZE),
        (PAGE_SIZE + 24, 4, PAGE_SIZE + 24),
        (SEGMENT_SIZE + 36, 4, SEGMENT_SIZE),
    ],
)
def test_get_record_end_removes_only_page_header(insert_lsn, alignment, expected):
    assert get_record_end(insert_lsn, PAGE_SIZE, SEGMENT_SIZE, alignment) == expected


def test_compute_lag_is_age_of_oldest_unreplayed_sample():
    history = FlushHistory(10)
    for lsn, flushed_at in ((100, 1.0), (200, 2.0), (200, 3.0), (300, 4.0)):
        history.record_position(WalPosition(1, 1, lsn), flushed_at)
    lags = [history.compute_lag(WalPosition(1, 1, lsn), 10.0) for lsn in (50, 100, 200, 300, 400)]
    assert lags == [9, 8, 6, 0, 0]
    history.record_position(WalPosition(1, 2, 250), 11.0)
    assert history.compute_lag(WalPosition(1, 1, 400), 12.0) is None
    assert history.compute_lag(WalPosition(1, 2, 100), 12.0) == 1
