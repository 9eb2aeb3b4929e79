"""One session: its identity, health check, watchdog and transaction scope."""
