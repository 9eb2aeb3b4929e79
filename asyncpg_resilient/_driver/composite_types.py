"""The composite types that a connection has loaded. Only these types change under one OID."""

import math
from collections.abc import Iterable
from time import monotonic
from typing import Any

ATTRIBUTES_QUERY = """SELECT t.oid, a.attname::text, a.atttypid
    FROM pg_catalog.pg_type t JOIN pg_catalog.pg_attribute a ON a.attrelid = t.typrelid
    WHERE t.oid = ANY($1::oid[]) AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum"""


class CompositeTypes:
    """What asyncpg's type cache holds about composite types.

    Attributes:
        attributes: For each OID, the name and the type OID of each attribute.
        verified_at: A time at which the catalog matched `attributes`.
    """

    def __init__(self) -> None:
        self.attributes: dict[int, list[tuple[str, int]]] = {}
        self.verified_at = -math.inf
        self._containing_oids: set[int] = set()  # also their arrays, domains and ranges

    def add(self, type_infos: Iterable[Any]) -> None:
        """Record the result of asyncpg's introspection, which lists element types first."""
        if not self.attributes:
            self.verified_at = monotonic()
        for info in type_infos:
            element_oids = (info["elemtype"], info["basetype"], info["range_subtype"])
            if info["attrtypoids"]:
                attributes = list(zip(info["attrnames"], info["attrtypoids"], strict=True))
                self.attributes.setdefault(info["oid"], attributes)  # asyncpg keeps the first too
            if info["attrtypoids"] or not self._containing_oids.isdisjoint(element_oids):
                self._containing_oids.add(info["oid"])

    def clear(self) -> None:
        """Record that asyncpg's type cache was cleared."""
        self.attributes.clear()
        self._containing_oids.clear()

    def expire(self) -> None:
        """Have the types verified before the next statement that is prepared with one."""
        self.verified_at = -math.inf

    def is_used_by(self, statement: Any) -> bool:
        """Return True if a parameter or a column of a new `statement` has a composite type."""
        if not self.attributes or statement.ignore_custom_codec:
            return False
        types = (*statement._get_parameters(), *(a.type for a in statement._get_attributes()))
        return any(data_type.oid in self._containing_oids for data_type in types)

    def matches_catalog(self, rows: Iterable[Any]) -> bool:
        """Return True if `rows`, the result of `ATTRIBUTES_QUERY`, show no change."""
        current: dict[int, list[tuple[str, int]]] = {}
        for oid, name, type_oid in rows:
            current.setdefault(oid, []).append((name, type_oid))
        return current == self.attributes
