"""The stock dialect's codecs, on sessions that native calls use too."""

from collections.abc import Callable
from typing import Any

from .._driver.adapter import get_codec_arguments
from ._lease import SessionState

# In the binary format, a jsonb value is a version byte followed by the text.
_BINARY_PREFIXES = {"json": b"", "jsonb": b"\x01"}


async def install_json_codecs(state: SessionState, deserialize: Callable[[str], object]) -> None:
    """Decode JSON with `deserialize` while SQLAlchemy uses the session, which passes JSON as text.

    Native calls keep the codec from the user's `init`, or else exchange text, as in asyncpg.
    """
    for type_name in _BINARY_PREFIXES:
        await _install_json_codec(state, type_name, deserialize)


async def _install_json_codec(
    state: SessionState, type_name: str, deserialize: Callable[[str], object]
) -> None:
    native_codec = get_codec_arguments(state.conn, "pg_catalog", type_name)
    is_text = native_codec is not None and native_codec.get("format", "text") == "text"
    prefix = _BINARY_PREFIXES[type_name]

    def encode_text(text: str) -> str | bytes:
        return text if is_text else prefix + str.encode(text)

    def decode_text(data: Any) -> str:
        return data if is_text else data[len(prefix) :].decode()  # type: ignore[no-any-return]

    encode_native = encode_text if native_codec is None else native_codec["encoder"]
    decode_native = decode_text if native_codec is None else native_codec["decoder"]
    await state.conn.set_type_codec(
        type_name,
        schema="pg_catalog",
        encoder=lambda value: encode_text(value) if state.is_leased else encode_native(value),
        decoder=lambda data: (
            deserialize(decode_text(data)) if state.is_leased else decode_native(data)
        ),
        format="text" if is_text else "binary",
    )


async def install_inet_codecs(state: SessionState) -> None:
    """Exchange inet and cidr values as text, for `native_inet_types=False`."""
    for type_name in ("inet", "cidr"):
        await state.conn.set_type_codec(type_name, schema="pg_catalog", encoder=str, decoder=str)
