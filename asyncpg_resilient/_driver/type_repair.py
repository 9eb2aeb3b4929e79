"""Keep asyncpg's type information and codecs valid across migrations."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import asyncpg

from .composite_types import ATTRIBUTES_QUERY, CompositeTypes
from .staleness import FIRST_USER_OID

_Base: Any = object
if TYPE_CHECKING:
    _Base = Any


class _CodecRegistration(NamedTuple):
    """A codec that the user set. asyncpg stores it by OID, which changes with a recreated type."""

    oid: int
    register: Callable[[], Awaitable[None]]


class TypeRepairMixin(_Base):  # type: ignore[misc]
    """Overrides the type cache and the codec methods of `asyncpg.Connection`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._codecs: dict[tuple[str, str], _CodecRegistration] = {}
        self._last_type_oid = self._introspection_count = 0
        self._composite_types = CompositeTypes()
        self._are_codecs_stale = False

    def _drop_local_type_cache(self) -> None:
        if self._protocol is not None:
            super()._drop_local_type_cache()
            self._are_codecs_stale = bool(self._codecs)
            self._composite_types.clear()

    async def _verify_composite_types(self, timeout: float | None) -> bool:
        """Return True if the loaded composite types match the catalog."""
        composite_types, started_at = self._composite_types, monotonic()
        args, command_count = (list(composite_types.attributes),), self._transport.command_count
        self._introspection_count += 1
        try:
            rows, _ = await self._do_execute(
                ATTRIBUTES_QUERY,
                lambda statement, timeout: self._protocol.bind_execute(
                    statement, args, "", 0, False, timeout
                ),
                timeout,
                ignore_custom_codec=True,
                record_class=asyncpg.Record,
            )
        finally:
            self._transport.forget_commands_since(command_count)
        if is_current := composite_types.matches_catalog(rows):
            composite_types.verified_at = started_at
        return is_current

    async def set_type_codec(self, typename: str, *, schema: str = "public", **codec: Any) -> None:
        await super().set_type_codec(typename, schema=schema, **codec)
        self._record_codec(self.set_type_codec, typename, schema, codec)

    async def set_builtin_type_codec(
        self, typename: str, *, schema: str = "public", **codec: Any
    ) -> None:
        await super().set_builtin_type_codec(typename, schema=schema, **codec)
        self._record_codec(self.set_builtin_type_codec, typename, schema, codec)

    async def reset_type_codec(self, typename: str, *, schema: str = "public") -> None:
        await super().reset_type_codec(typename, schema=schema)
        self._codecs.pop((schema, typename), None)

    def _record_codec(
        self,
        method: Callable[..., Awaitable[None]],
        typename: str,
        schema: str,
        codec: dict[str, Any],
    ) -> None:
        if self._last_type_oid >= FIRST_USER_OID:
            register = functools.partial(method, typename, schema=schema, **codec)
            self._codecs[schema, typename] = _CodecRegistration(self._last_type_oid, register)

    async def _introspect_type(self, typename: str, schema: str) -> Any:
        type_info = await super()._introspect_type(typename, schema)
        self._last_type_oid = type_info["oid"]
        return type_info

    async def _introspect_types(self, typeoids: Any, timeout: float | None) -> Any:
        self._introspection_count += 1
        type_infos, statement = await super()._introspect_types(typeoids, timeout)
        for type_info in type_infos:
            codec = self._codecs.get((type_info["ns"], type_info["name"]))
            if codec is not None and codec.oid != type_info["oid"]:
                await self._register_codecs_again()
        self._composite_types.add(type_infos)
        return type_infos, statement

    async def _register_codecs_again(self) -> None:
        # The list is empty meanwhile, because registering a codec prepares statements itself.
        codecs, self._codecs, self._are_codecs_stale = self._codecs, {}, False
        section, section_state = (
            self._stmt_exclusive_section,
            self._stmt_exclusive_section._acquired,
        )
        section._acquired = 0
        try:
            for codec in codecs.values():
                with contextlib.suppress(ValueError):  # the type does not exist at the moment
                    await codec.register()
        except BaseException:
            self._are_codecs_stale = True
            raise
        finally:
            section._acquired = section_state
            self._codecs = codecs | self._codecs
