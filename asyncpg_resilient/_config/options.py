"""A client's options and their validation."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import asyncpg

from .._common.backoff import Backoff
from .._common.validation import validate_number
from .._common.values import ConnectionEvent
from .plan import ConnectPlan

if TYPE_CHECKING:  # asyncpg's classes are generic only in its stubs
    Connection = asyncpg.Connection[Any]
else:
    Connection = asyncpg.Connection

type Dsn = str | Callable[[], str | Awaitable[str]] | None
type Hook = Callable[[Connection], Awaitable[object]]
type Counter = Literal["timeouts", "gaps", "retries", "unknown_outcomes", "rejected"]
type Duration = Literal["create_time", "wait_time", "failed_wait_time", "use_time", "downtime"]
type Measure = Duration | Counter
type Meter = Callable[[Measure, float], None]

DEFAULT_TIMEOUT = 5.0
_ASYNCPG_ARGUMENTS = frozenset(inspect.signature(asyncpg.connect).parameters)


@dataclass(repr=False, kw_only=True)
class Options:
    """The constructor arguments of a client. The docstrings of the client classes describe them.

    Attributes:
        is_pool: False for a connection, which is a pool of one session that is never reset.
        is_read_only: Make each session refuse writes, except behind a pooler in transaction mode.
        plan_loader: Replaces `dsn` and the connect arguments as the source of the hosts.
        meters: Add-ons append functions here, which receive each duration and count.
    """

    dsn: Dsn
    health_check_interval: float | None
    health_check_timeout: float
    backoff: Backoff
    wait_timeout: float | None
    acquire_timeout: float | None
    max_waiting: int | None
    background: bool
    pipeline: bool
    commit_log: bool
    init: Hook | None
    on_event: Callable[[ConnectionEvent], object] | None
    listen_dsn: Dsn
    max_total_buffer_bytes: int
    name: str | None
    connect_kwargs: dict[str, Any]
    is_pool: bool = False
    init_size: int = 1
    min_size: int = 1
    max_size: int = 1
    max_queries: int | None = None
    max_lifetime: float | None = None
    max_inactive_connection_lifetime: float = 0
    connect: Callable[..., Awaitable[Connection]] | None = None
    setup: Hook | None = None
    reset: Hook | None = None
    is_read_only: bool = False
    plan_loader: Callable[[], Awaitable[ConnectPlan]] | None = None
    meters: list[Meter] = field(default_factory=list)

    def validate(self) -> None:
        """Raise TypeError or ValueError for the first invalid option."""
        self._validate_types()
        self._validate_numbers()
        if self.connect is None and (unknown := self.connect_kwargs.keys() - _ASYNCPG_ARGUMENTS):
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if self.min_size > self.max_size:
            raise ValueError(
                f"min_size ({self.min_size}) must not exceed max_size ({self.max_size})"
            )
        if not self.min_size <= self.init_size <= self.max_size:
            raise ValueError(
                f"init_size ({self.init_size}) must be from min_size ({self.min_size}) "
                f"to max_size ({self.max_size})"
            )

    def _validate_types(self) -> None:
        for name in ("dsn", "listen_dsn"):
            value = getattr(self, name)
            if not (isinstance(value, str | None) or callable(value)):
                raise TypeError(f"{name} must be a str or a function, not {type(value).__name__}")
        for name in ("init", "on_event", "connect", "setup", "reset"):
            value = getattr(self, name)
            if not (value is None or callable(value)):
                raise TypeError(f"{name} must be a function, not {type(value).__name__}")
        for name, expected in (("backoff", Backoff), ("pipeline", bool), ("commit_log", bool)):
            if not isinstance(value := getattr(self, name), expected):
                raise TypeError(f"{name} must be a {expected.__name__}, not {type(value).__name__}")
        for name, base in (("connection_class", Connection), ("record_class", asyncpg.Record)):
            if not issubclass(self.connect_kwargs.get(name, base), base):
                raise TypeError(f"{name} must be a subclass of asyncpg.{base.__name__}")

    def _validate_numbers(self) -> None:
        validate_number("health_check_timeout", self.health_check_timeout, 0, exclusive=True)
        validate_number("max_total_buffer_bytes", self.max_total_buffer_bytes, 1)
        validate_number("max_size", self.max_size, 1, is_whole=True)
        validate_number("min_size", self.min_size, 0, is_whole=True)
        validate_number("init_size", self.init_size, 0, is_whole=True)
        idle_lifetime = self.max_inactive_connection_lifetime
        validate_number("max_inactive_connection_lifetime", idle_lifetime, 0)
        for name in ("health_check_interval", "max_lifetime"):
            if (value := getattr(self, name)) is not None:
                validate_number(name, value, 0, exclusive=True)
        for name in ("wait_timeout", "acquire_timeout"):
            if (value := getattr(self, name)) is not None:
                validate_number(name, value, 0)
        for name, minimum in (("max_waiting", 0), ("max_queries", 1)):
            if (value := getattr(self, name)) is not None:
                validate_number(name, value, minimum, is_whole=True)
        if self.connect_kwargs.get("timeout") is not None:
            validate_number("timeout", self.connect_kwargs["timeout"], 0, exclusive=True)

    @property
    def timeout(self) -> float | None:
        """The time limit of one connection attempt."""
        timeout: float | None = self.connect_kwargs.get("timeout", DEFAULT_TIMEOUT)
        return timeout

    @property
    def connection_class(self) -> Any:
        """The user's subclass of `asyncpg.Connection`, or that class itself."""
        return self.connect_kwargs.get("connection_class", asyncpg.Connection)

    @property
    def has_call_hooks(self) -> bool:
        """True if the user's code takes part in each call, and may send statements of its own."""
        has_subclass = self.connection_class is not asyncpg.Connection
        return has_subclass or self.setup is not None or self.reset is not None

    def replace_connect_arguments(self, dsn: Dsn, connect_kwargs: dict[str, Any]) -> None:
        """Use these for new sessions. If they are invalid, raise and change nothing."""
        previous = self.dsn, self.connect_kwargs
        self.dsn, self.connect_kwargs = dsn, connect_kwargs
        try:
            self.validate()
        except BaseException:
            self.dsn, self.connect_kwargs = previous
            raise

    def record_measurement(self, measure: Measure, value: float) -> None:
        """Pass a duration or a count to the add-ons."""
        for meter in self.meters:
            meter(measure, value)
