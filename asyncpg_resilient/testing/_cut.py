"""The rules of `FaultProxy.cut_at`, and the exact bytes that pass before a cut. No I/O."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from ._protocol import Command, Message, MessageSplitter, RequestTracker

CLIENT_MESSAGE_TYPES = frozendict(
    Parse=b"P", Bind=b"B", Execute=b"E", Sync=b"S", Query=b"Q", CopyData=b"d", CopyDone=b"c"
)
SERVER_MESSAGE_TYPES = frozendict(
    DataRow=b"D", CommandComplete=b"C", ReadyForQuery=b"Z", Notification=b"A", CopyOutData=b"d"
)

type CutTiming = Literal["before", "after", "answered"]
type CutMethod = Literal["reset", "silence"]
type NewConnectionFault = Literal["refuse", "black_hole"]


class Cut(threading.Event):
    """An event that is set when a `cut_at` rule first fires. `count` is the number of cuts."""

    count = 0

    def _record_cut(self) -> None:
        self.count += 1
        self.set()


@dataclass(eq=False, kw_only=True)
class CutRule:
    """The arguments of one `cut_at` call. `skip` and `times` count down."""

    from_client: bool
    message_type: bytes
    containing: bytes
    when: CutTiming
    by: CutMethod
    skip: int
    times: int
    then: NewConnectionFault | None
    cut: Cut

    def consume_match(self, message: Message, statements: Collection[bytes]) -> bool:
        """Return whether to cut at `message`. A match decrements `skip` or `times`."""
        if message.type != self.message_type or not self.times:
            return False
        if not any(self.containing in text for text in (message.prefix, *statements)):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.times -= 1
        return True


class CutFilter:
    """Passes both directions of one connection up to the position that a rule specifies.

    A cut at a client message treats a pipeline as if its commands were sent one at a time: the
    responses to earlier commands pass, and later commands do not reach the server.
    """

    def __init__(self) -> None:
        self._client_splitter = MessageSplitter(from_client=True)
        self._server_splitter = MessageSplitter(from_client=False)
        self._tracker = RequestTracker()
        self._rule: CutRule | None = None  # The rule that has matched.
        self._command: Command | None = None  # The command that contains a matched client message.
        self._passes_client_data = self._passes_server_data = True
        self._is_last_client_message = False

    @property
    def triggered_rule(self) -> CutRule | None:
        """The rule that has matched, once the filter has returned all bytes before its cut."""
        if self._rule is None or self._passes_client_data or self._passes_server_data:
            return None
        if self._rule.when == "answered":
            assert self._command is not None
            # If a COPY awaits data that the filter withholds, its response ends there.
            if self._tracker.responding_command and self._command.is_complete:
                return None
        return self._rule

    def filter_client_data(self, data: bytes, rules: Sequence[CutRule]) -> bytes:
        """Return the bytes to send to the server."""
        rules = [rule for rule in rules if rule.from_client and rule.times]
        types = RequestTracker.CLIENT_TYPES | {rule.message_type for rule in rules}
        output = bytearray()
        for item in self._client_splitter.split_data(data, types):
            if not self._passes_client_data:
                break
            if isinstance(item, bytes):
                output += item
            elif item is None:
                self._passes_client_data = not self._is_last_client_message
            else:
                self._inspect_client_message(item, rules)
        return bytes(output)

    def filter_server_data(self, data: bytes, rules: Sequence[CutRule]) -> bytes:
        """Return the bytes to send to the client."""
        rules = [rule for rule in rules if not rule.from_client and rule.times]
        types = RequestTracker.SERVER_TYPES | {rule.message_type for rule in rules}
        output = bytearray()
        for item in self._server_splitter.split_data(data, types):
            if isinstance(item, bytes):
                if self._passes_server_data:
                    output += item
            elif item is not None:
                self._inspect_server_message(item, rules)
            elif self._rule is not None and not self._has_earlier_command():
                self._passes_server_data = False
        return bytes(output)

    def _inspect_client_message(self, message: Message, rules: list[CutRule]) -> None:
        statements = self._tracker.record_client_message(message)
        if self._match_rule(message, statements, rules):
            self._command = self._tracker.command
            self._passes_server_data = self._has_earlier_command()
        if (rule := self._rule) is None:
            return
        if rule.when == "before":
            self._passes_client_data = False
        elif rule.when == "after" and rule.message_type != b"E":
            self._is_last_client_message = True
        else:
            self._is_last_client_message = self._tracker.command.is_complete

    def _inspect_server_message(self, message: Message, rules: list[CutRule]) -> None:
        statements = self._tracker.record_server_message(message)
        if rule := self._match_rule(message, statements, rules):
            self._passes_client_data = False
            self._passes_server_data = rule.when == "after"

    def _match_rule(
        self, message: Message, statements: Collection[bytes], rules: list[CutRule]
    ) -> CutRule | None:
        """Select the rule that matches `message`, unless one matched an earlier message."""
        if self._rule is None:
            for rule in rules:
                if rule.consume_match(message, statements):
                    self._rule = rule
                    return rule
        return None

    def _has_earlier_command(self) -> bool:
        """Return whether a command before the matched one still awaits its response."""
        responding_command = self._tracker.responding_command
        return self._command is not None and responding_command not in (None, self._command)
