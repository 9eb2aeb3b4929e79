"""Channels that lose no message: each message is a row, and NOTIFY only wakes the readers."""

from ._administration import forget, seek
from ._lag import get_lag
from ._publishing import publish
from ._readers import consume, listen, subscribe
from ._schema import SCHEMA, NotInstalledError, install
from ._stream import Stream
from ._subscription import Subscription
from ._values import Message, ReaderLag

__all__ = [
    "SCHEMA",
    "Message",
    "NotInstalledError",
    "ReaderLag",
    "Stream",
    "Subscription",
    "consume",
    "forget",
    "get_lag",
    "install",
    "listen",
    "publish",
    "seek",
    "subscribe",
]
