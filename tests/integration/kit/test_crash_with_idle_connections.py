"""`Postgres.crash()` while clients connect and send no startup message."""

import socket
import threading
from contextlib import ExitStack, suppress


def test_crash_does_not_wait_for_idle_connections_opened_during_it(postgres):
    postgres.configure(authentication_timeout="10min")

    def open_idle_connections(stack, crashed):
        with suppress(OSError):
            for _ in range(150):
                stack.enter_context(socket.create_connection((postgres.host, postgres.port)))
                if crashed.wait(0.002):
                    return

    # A connection must arrive after the postmaster signals its children and before it exits.
    for _ in range(6):
        with ExitStack() as stack:
            crashed = threading.Event()
            thread = threading.Thread(target=open_idle_connections, args=(stack, crashed))
            thread.start()
            stack.callback(thread.join)
            stack.callback(crashed.set)
            postgres.crash()
        postgres.start()
        assert postgres.sql("SELECT 1") == "1"
