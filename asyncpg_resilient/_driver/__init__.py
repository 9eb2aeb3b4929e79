"""All code that depends on asyncpg's internals or on the wire protocol."""
