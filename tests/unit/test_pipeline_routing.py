"""Each response receives exactly its own bytes, however the stream is split. No server is used."""

import random
from dataclasses import dataclass, field

import pytest

from asyncpg_resilient._driver.framing import (
    READY_IDLE_MESSAGE,
    encode_message,
    find_message_end,
    parse_error_fields,
    parse_text_row,
)
from asyncpg_resilient._driver.pipeline import Pipeline
from asyncpg_resilient._driver.responses import BatchResponse, CallerResponse, InternalBatch
from asyncpg_resilient._driver.transaction_monitor import (
    StatementKind,
    classify_text,
    has_transaction_ended,
)


def build_message(letter, body=b""):
    return encode_message(ord(letter), body)


BIND_COMPLETE = build_message("2")
COMMAND_COMPLETE = build_message("C", b"SELECT 1\0")
ERROR = build_message("E", b"SERROR\0C57014\0Mcanceled\0\0")
NOTICE = build_message("N", b"SNOTICE\0MZ\0\0")
PARAMETER_STATUS = build_message("S", b"TimeZone\0UTC\0")
IMITATIONS = [READY_IDLE_MESSAGE, COMMAND_COMPLETE, ERROR, PARAMETER_STATUS, b"Z", b"\0\0\0"]


def split_messages(data):
    messages, offset = [], 0
    while (end := find_message_end(data, offset)) is not None:
        messages.append(bytes(data[offset:end]))
        offset = end
    assert offset == len(data)
    return messages


def split_randomly(rng, data):
    max_size, offset = rng.choice([1, 3, 7, 40, 1000, len(data)]), 0
    while offset < len(data):
        size = rng.randint(1, max_size)
        yield data[offset : offset + size]
        offset += size


def build_rows(rng):
    bodies = (
        b"".join(rng.choices(IMITATIONS, k=rng.randint(0, 4))) for _ in range(rng.randint(0, 4))
    )
    return [build_message("D", body) for body in bodies]


@dataclass
class Scenario:
    """A random series of requests, the server's stream, and what each receiver must get."""

    rng: random.Random
    responses: list = field(default_factory=list)
    stream: list = field(default_factory=list)
    connection_messages: list = field(default_factory=list)
    expected_by_caller: list = field(default_factory=list)
    expected_failures: list = field(default_factory=list)

    def add_message(self, message, caller_messages):
        """Append a message, sometimes after an asynchronous one. `caller_messages` receives it."""
        if self.rng.random() < 0.1:
            extra = self.rng.choice([NOTICE, PARAMETER_STATUS])
            self.stream.append(extra)
            is_for_caller = extra is NOTICE and caller_messages is not None and message is not ERROR
            if extra is NOTICE and message is ERROR:
                self.stream.pop()  # either receiver may get a notice at this boundary
            else:
                (caller_messages if is_for_caller else self.connection_messages).append(extra)
        self.stream.append(message)
        if caller_messages is not None:
            caller_messages.append(message)

    def add_batch(self, batch, has_sync, caller_messages, is_skipped=False):
        """Append the response to an internal batch. Return True if it failed."""
        response = BatchResponse(batch, has_sync)
        self.responses.append(response)
        has_failed = is_skipped
        for index in range(0 if is_skipped else batch.statement_count):
            if self.rng.random() < 0.05:
                is_forwarded = not has_sync and index < batch.caller_error_count
                self.add_message(ERROR, caller_messages if is_forwarded else None)
                has_failed = True
                break
            self.add_message(BIND_COMPLETE, None)
            self.add_message(COMMAND_COMPLETE, None)
        if has_sync:
            self.add_message(READY_IDLE_MESSAGE, None)
        self.expected_failures.append((response, has_failed))
        return has_failed

    def add_statement(self, caller_messages):
        """Append the messages of a caller's statement. Return True if it failed."""
        has_failed = self.rng.random() < 0.2
        for message in [BIND_COMPLETE, *build_rows(self.rng)]:
            self.add_message(message, caller_messages)
        self.add_message(ERROR if has_failed else COMMAND_COMPLETE, caller_messages)
        return has_failed

    def add_call(self, prefix, suffix):
        received, expected = bytearray(), []
        self.expected_by_caller.append((received, expected))
        form = self.rng.choice(["plain", "prefix", "suffix", "trailing"])
        is_skipped = form == "prefix" and self.add_batch(prefix, False, expected)
        if form == "suffix":
            self.responses.append(CallerResponse(received.extend, ends_with_statement=True))
            self.add_batch(suffix, False, expected, is_skipped=self.add_statement(expected))
            self.responses.append(CallerResponse(received.extend))
        else:
            self.responses.append(CallerResponse(received.extend))
            if not is_skipped:
                self.add_statement(expected)
        self.add_message(READY_IDLE_MESSAGE, expected)
        if form == "trailing":
            self.add_batch(suffix, True, None)


@pytest.mark.parametrize("seed", range(20))
def test_receive_with_any_split_routes_each_message_to_its_own_caller(seed):
    rng = random.Random(seed)
    prefix = InternalBatch(["a", "b"], is_cached=True, caller_error_count=2)
    suffix = InternalBatch(["a", "b", "c"], is_cached=True, caller_error_count=1)
    for _ in range(100):
        scenario, connection_data = Scenario(rng), bytearray()
        for _ in range(rng.randint(1, 8)):
            scenario.add_call(prefix, suffix)
        pipeline = Pipeline(connection_data.extend, lambda: False)
        pipeline.responses.extend(scenario.responses)
        for chunk in split_randomly(rng, b"".join(scenario.stream)):
            pipeline.receive(chunk)
        assert not pipeline.responses
        for received, expected in scenario.expected_by_caller:
            # A notice right after an internal batch may go to the caller or to the connection.
            actual = [message for message in split_messages(received) if message != NOTICE]
            assert actual == [message for message in expected if message != NOTICE]
        all_data = connection_data + b"".join(data for data, _ in scenario.expected_by_caller)
        assert split_messages(all_data).count(NOTICE) == scenario.stream.count(NOTICE)
        statuses = [message for message in split_messages(connection_data) if message != NOTICE]
        assert statuses == [PARAMETER_STATUS] * scenario.stream.count(PARAMETER_STATUS)
        for response, has_failed in scenario.expected_failures:
            assert response.has_failed == has_failed


@pytest.mark.parametrize("seed", range(10))
def test_response_registered_after_unparsed_response_starts_at_message_boundary(seed):
    rng = random.Random(seed)
    for _ in range(300):
        first = b"".join([*build_rows(rng), COMMAND_COMPLETE, READY_IDLE_MESSAGE])
        notifications = build_message("A", b"\0\1\2\3c\0" + b"Z" * rng.randint(0, 30) + b"\0") * 2
        second = b"".join([*build_rows(rng), COMMAND_COMPLETE, READY_IDLE_MESSAGE])
        connection_data, caller_data = bytearray(), bytearray()
        pipeline = Pipeline(connection_data.extend, lambda: len(connection_data) < len(first))  # noqa: B023
        split_index = rng.randint(0, len(notifications))
        for chunk in split_randomly(rng, first + notifications[:split_index]):
            pipeline.receive(chunk)
        pipeline.responses.append(CallerResponse(caller_data.extend))
        for chunk in split_randomly(rng, notifications[split_index:] + second):
            pipeline.receive(chunk)
        assert not pipeline.responses
        assert split_messages(connection_data) + split_messages(caller_data) == split_messages(
            first + notifications + second
        )


def test_parse_text_row_returns_text_and_nulls():
    body = b"\0\3" + b"\0\0\0\2ab" + b"\xff\xff\xff\xff" + b"\0\0\0\0"
    assert parse_text_row(build_message("D", body)) == ["ab", None, ""]


def test_parse_error_fields_returns_fields_by_code():
    assert parse_error_fields(ERROR) == {"S": "ERROR", "C": "57014", "M": "canceled"}


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (b"commit", StatementKind.CONTROL),
        (b"SELECT 1;END", StatementKind.CONTROL),
        (b"/* note */ ROLLBACK AND CHAIN", StatementKind.CONTROL),
        (b"-- note\nABORT", StatementKind.CONTROL),
        (b"INSERT INTO t VALUES (1); PREPARE TRANSACTION 'a'", StatementKind.CONTROL),
        (b" insert INTO commits VALUES (CASE WHEN true THEN 1 END)", StatementKind.WRITE),
        (b"SELECT end_date FROM t", StatementKind.OTHER),
    ],
)
def test_classify_text_finds_each_statement_that_can_end_a_transaction(sql, expected):
    assert classify_text(sql) is expected


@pytest.mark.parametrize(
    ("sql", "tags", "is_idle", "expected"),
    [
        (b"COMMIT AND CHAIN", [b"COMMIT"], False, True),
        (b"ROLLBACK AND CHAIN", [b"ROLLBACK"], False, True),
        (b"ROLLBACK; BEGIN", [b"ROLLBACK", b"BEGIN"], False, True),
        (b"COMMIT", [], True, True),  # a deferred constraint failed
        (b"ROLLBACK TO a", [b"ROLLBACK"], False, False),
        (b"PREPARE a AS SELECT 1", [b"PREPARE"], False, False),
    ],
)
def test_has_transaction_ended_follows_tags_and_status(sql, tags, is_idle, expected):
    assert has_transaction_ended(sql, tags, is_idle) is expected
