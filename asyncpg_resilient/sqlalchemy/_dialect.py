"""The dialect: the stock asyncpg dialect, with this library's connections and pool."""

import json
from typing import Any, cast

import asyncpg
from sqlalchemy import URL, Engine, event, exc
from sqlalchemy.dialects.postgresql.asyncpg import AsyncAdapt_asyncpg_dbapi, PGDialect_asyncpg
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.util import await_

from .._client.pool import ResilientPool
from ._codecs import install_inet_codecs, install_json_codecs
from ._connection import ConnectionOptions, DBAPIConnection, raise_dbapi_error
from ._lease import Lease, SessionState
from ._pool import CUSTOM_CREATOR_MESSAGE, ConnectArguments, EnginePool, is_reading_arguments
from ._session_source import SessionSource
from ._url import build_connect_arguments


def get_client(engine: AsyncEngine | Engine) -> ResilientPool:
    """Return the client whose sessions `engine` checks out, for `listen` and other native calls.

    Inside an event loop, this starts to open the client. `engine.dispose()` closes it, and the
    engine then has a new one. Native calls do not join the engine's transactions.

    Raises:
        TypeError: The URL of `engine` does not start with `postgresql+asyncpg_resilient`.
    """
    dialect = getattr(engine, "dialect", None)
    if not isinstance(engine, AsyncEngine | Engine) or not isinstance(dialect, ResilientDialect):
        raise TypeError(f"expected an engine for postgresql+asyncpg_resilient://, got {engine!r}")
    return dialect.get_engine_pool(engine).source.get_client()


class _DBAPIModule(AsyncAdapt_asyncpg_dbapi):
    """The stock dialect's exception classes."""

    def connect(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse `async_creator`, which is the only caller."""
        raise exc.ArgumentError(CUSTOM_CREATOR_MESSAGE)


class _DedicatedSession:
    """Owns the one-session client of a connection in another pool class, such as `NullPool`."""

    def __init__(self, source: SessionSource) -> None:
        self._source = source

    async def replace_lease(self, lost_lease: Lease, error: BaseException) -> Lease:
        self._source.release_lease(lost_lease)
        try:
            return await self._source.acquire_lease(None, is_retry=True)
        except BaseException:
            await self._source.close()  # The connection is invalidated, and has no lease to close.
            raise

    def close_lease(self, lease: Lease) -> None:
        self._source.begin_closing()
        self._source.close_lease(lease)

    async def wait_closed(self) -> None:
        await self._source.close()


class ResilientDialect(PGDialect_asyncpg):
    """The dialect of `postgresql+asyncpg_resilient://`. It compiles the same SQL as its base."""

    driver = "asyncpg_resilient"
    supports_statement_cache = True
    poolclass = EnginePool

    _native_pool: EnginePool | None = None

    @classmethod
    def import_dbapi(cls) -> Any:
        return _DBAPIModule(asyncpg)

    @classmethod
    def load_provisioning(cls) -> None:
        """Use the stock dialect's setup code in SQLAlchemy's test suite."""
        PGDialect_asyncpg.load_provisioning()

    @classmethod
    def engine_created(cls, engine: Engine) -> None:
        if not isinstance(engine.pool, EnginePool):
            dialect = cast("ResilientDialect", engine.dialect)
            event.listen(engine, "engine_disposed", dialect._dispose_native_pool)

    def create_connect_args(self, url: URL) -> tuple[list[Any], dict[str, Any]]:
        return [], build_connect_arguments(url)

    def connect(self, *args: Any, **arguments: Any) -> Any:
        """Open a connection with a client of its own, unless `EnginePool` is the caller."""
        if args:
            arguments["dsn"] = args[0]
        names = arguments.keys() & ConnectionOptions.__annotations__.keys()
        options = cast("ConnectionOptions", {name: arguments.pop(name) for name in names})
        if is_reading_arguments.get():
            return ConnectArguments(arguments, options)
        source = SessionSource(arguments | {"min_size": 1, "max_size": 1}, self.install_codecs)
        try:
            lease = await_(source.acquire_lease(None, is_retry=False))
        except BaseException as error:
            await_(source.close())
            raise_dbapi_error(self, error)
        connection = DBAPIConnection(self, lease.state.conn, _DedicatedSession(source), options)
        connection.attach_lease(lease)
        return connection

    def on_connect(self) -> None:
        """Return no hook: the client calls `install_codecs` for each session."""

    async def install_codecs(self, state: SessionState) -> None:
        """Set the codecs that the stock dialect sets in `on_connect`."""
        await install_json_codecs(state, self._json_deserializer or json.loads)
        if self._native_inet_types is False:
            await install_inet_codecs(state)

    def get_driver_connection(self, connection: Any) -> Any:
        return connection.driver_connection

    def get_engine_pool(self, engine: AsyncEngine | Engine) -> EnginePool:
        """Return the pool of `engine`, or, for another pool class, one for native calls only."""
        if isinstance(engine.pool, EnginePool):
            return engine.pool
        if self._native_pool is None:
            self._native_pool = EnginePool(engine.pool._creator, dialect=self)
        return self._native_pool

    def _dispose_native_pool(self, engine: Engine) -> None:
        pool, self._native_pool = self._native_pool, None
        if pool is not None:
            pool.dispose()
