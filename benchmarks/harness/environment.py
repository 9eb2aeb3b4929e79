"""The server and proxies of a case. They run outside the worker, so they use none of its CPU."""

import re
import time

from asyncpg_resilient.testing import FaultProxy, Postgres

from .relay import DelayRelay

SERVER_SETTINGS = {
    "shared_buffers": "128MB",
    "max_wal_size": "4GB",  # No checkpoint or vacuum runs during a round.
    "autovacuum": False,
    "log_line_prefix": "%n ",
}


class Environment:
    """A server with the schema of `case`. `exit_stack` stops it.

    A subject calls the public methods through `WorkerContext.call_environment`, so their
    arguments and results must be JSON values.
    """

    def __init__(self, exit_stack, case):
        settings = {**SERVER_SETTINGS, **case.server_settings}
        self.postgres = exit_stack.enter_context(Postgres(settings=settings))
        if case.schema:
            self.postgres.sql(case.schema)
        self.proxy = exit_stack.enter_context(FaultProxy(self.postgres.dsn))
        self.relay = exit_stack.enter_context(DelayRelay((self.postgres.host, self.postgres.port)))

    def get_dsns(self):
        """Return the DSN fields of `WorkerContext`."""
        dsn = self.postgres.dsn
        delayed_dsn = dsn.replace(f":{self.postgres.port}/", f":{self.relay.address[1]}/")
        return {"dsn": dsn, "proxy_dsn": self.proxy.dsn, "delayed_dsn": delayed_dsn}

    def run_sql(self, script):
        """Run a psql script as the superuser, and return its output."""
        return self.postgres.sql(script)

    def start_black_hole(self, includes_new_connections=False):
        """Stop forwarding the proxy's connections, without closing them."""
        self.proxy.black_hole(includes_new_connections)

    def count_connect_attempts(self):
        """Return the number of connections that the proxy has accepted."""
        return self.proxy.accepted

    def restart_server(self, downtime_seconds):
        """Return the Unix times at which the server had stopped, and logged that it was ready."""
        self.postgres.stop()
        stopped_at = time.time()
        time.sleep(downtime_seconds)
        self.postgres.start()
        ready_times = re.findall(r"([\d.]+) LOG: +database system is ready", self.postgres.log)
        return stopped_at, float(ready_times[-1])
