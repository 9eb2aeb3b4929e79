"""Each example as a subprocess, with real clients, across a database restart and SIGTERM."""

import asyncio
import json
import os
import re
import runpy
import signal
import socket
import subprocess
from contextlib import AsyncExitStack

import httpx
import psutil
import pytest
import websockets
from example_process import EXAMPLE_TIMEOUT, EXAMPLES_DIRECTORY, ExampleProcess
from support import count_backends, wait_until

from asyncpg_resilient import ResilientConnection


def create_http_client(url):
    return httpx.AsyncClient(base_url=url, timeout=EXAMPLE_TIMEOUT, trust_env=False)


async def test_fastapi_example_recovers_from_database_restart(postgres):
    async def receive_from_each(sockets):
        return [json.loads(await ws.recv()) for ws in sockets]

    async def is_ready():
        return (await http.get("/readyz")).status_code == 200

    async with (
        ExampleProcess("fastapi_app.py", postgres.dsn, "--port", 0) as app,
        AsyncExitStack() as stack,
    ):
        url = await app.wait_for_url()
        http = await stack.enter_async_context(create_http_client(url))
        websocket_url = url.replace("http", "ws") + "/orders/live"
        closed_socket, *sockets = [
            await stack.enter_async_context(websockets.connect(websocket_url, proxy=None))
            for _ in range(4)
        ]
        await closed_socket.close()
        created = await http.post("/orders", json={"item": "tea"})
        assert (created.status_code, created.json()) == (201, {"id": 1, "item": "tea"})
        assert await receive_from_each(sockets) == [{"id": "1"}] * 3
        assert (await http.post("/orders", json={"item": "a\0"})).status_code == 422

        await asyncio.to_thread(postgres.stop)
        refused = await http.post("/orders", json={"item": "never"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        not_ready = await http.get("/readyz")
        assert not_ready.status_code == 503
        assert not_ready.json()["detail"]["state"] == "reconnecting"
        assert "ConnectionRefusedError" in not_ready.json()["detail"]["reason"]

        pending_request = asyncio.create_task(http.get("/orders"))
        await asyncio.to_thread(postgres.start)
        assert (await pending_request).json() == [{"id": 1, "item": "tea"}]
        await wait_until(is_ready)
        assert await receive_from_each(sockets) == [{"reload": "reconnect"}] * 3
        order = (await http.post("/orders", json={"item": "milk"})).json()
        assert await receive_from_each(sockets) == [{"id": str(order["id"])}] * 3

        assert await app.stop() == -signal.SIGTERM  # uvicorn re-raises the signal after shutdown.
        with pytest.raises(websockets.ConnectionClosed, match="1012"):
            await sockets[0].recv()
    assert "Application shutdown complete" in app.output
    assert "Traceback" not in app.output
    assert postgres.sql("SELECT item FROM orders ORDER BY id").split() == ["tea", "milk"]
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_fastapi_example_sends_retry_after_only_for_unapplied_write(postgres, proxy):
    async with (
        ExampleProcess("fastapi_app.py", proxy.dsn, "--port", 0) as app,
        create_http_client(await app.wait_for_url()) as http,
    ):
        proxy.cut_at("Execute", containing="INSERT INTO orders", when="answered")
        lost = await http.post("/orders", json={"item": "rolled back"})
        assert (lost.status_code, lost.json()["outcome"]) == (503, "not applied")
        assert "Retry-After" in lost.headers

        proxy.cut_at("Query", containing="COMMIT", when="answered")
        unknown = await http.post("/orders", json={"item": "saved"})
        assert (unknown.status_code, unknown.json()["outcome"]) == (500, "unknown")
        assert "Retry-After" not in unknown.headers
        assert [order["item"] for order in (await http.get("/orders")).json()] == ["saved"]


async def test_fastapi_example_sheds_load_with_503(postgres):
    request_count, accepted_count = 70, 10 + 50  # max_size and MAX_WAITING
    async with (
        ExampleProcess("fastapi_app.py", postgres.dsn, "--port", 0) as app,
        create_http_client(await app.wait_for_url()) as http,
        ResilientConnection(postgres.dsn) as db,
    ):
        async with db.transaction() as conn:
            await conn.execute("LOCK orders")
            requests = []
            for index in range(request_count):
                requests.append(asyncio.create_task(http.post("/orders", json={"item": "tea"})))
                if index == 9:
                    await wait_until(
                        lambda: count_backends(postgres, "wait_event_type = 'Lock'") == 10
                    )
            await wait_until(
                lambda: sum(r.done() for r in requests) == request_count - accepted_count
            )
            for response in (request.result() for request in requests if request.done()):
                assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
                assert "overloaded" in response.json()["detail"]
        statuses = [response.status_code for response in await asyncio.gather(*requests)]
        assert statuses.count(201) == accepted_count
        assert await db.fetchval("SELECT count(*) FROM orders") == accepted_count


async def test_fastapi_example_reads_own_write_from_standby_in_another_worker(postgres):
    standby = postgres.standby()
    dsn = f"postgresql://postgres@127.0.0.1:{postgres.port},127.0.0.1:{standby.port}/postgres"

    async def has_read_on_standby():
        assert (await reader.get("/orders/1")).json() == {"id": 1, "item": "tea"}
        return int(standby.sql("SELECT pg_stat_get_numscans('orders_pkey'::regclass)"))

    async with (
        ExampleProcess("fastapi_app.py", dsn, "--port", 0) as writer_app,
        ExampleProcess("fastapi_app.py", dsn, "--port", 0) as reader_app,
        create_http_client(await writer_app.wait_for_url()) as writer,
        create_http_client(await reader_app.wait_for_url()) as reader,
    ):
        reader.cookies = (await writer.post("/orders", json={"item": "tea"})).cookies
        await wait_until(has_read_on_standby)
        standby.sql("SELECT pg_wal_replay_pause()")
        reader.cookies = (await writer.post("/orders", json={"item": "milk"})).cookies
        assert (await reader.get("/orders/2")).json() == {"id": 2, "item": "milk"}
        assert (await reader.get("/orders/3")).status_code == 404
        assert (await reader.get(f"/orders/{2**63}")).status_code == 422
        reader.cookies = {"consistency_token": "malformed"}
        assert (await reader.get("/orders/2")).status_code == 400


async def test_singleton_job_example_runs_in_one_process_and_is_taken_over(postgres):
    arguments = "singleton_job.py", postgres.dsn, "--interval", 0.02
    async with ExampleProcess(*arguments) as first:
        await first.wait_for_output("finished run 1")
        await asyncio.to_thread(postgres.restart)
        await first.wait_for_output("the lock 'singleton-job' was lost")
        await first.wait_for_output("finished run")
        async with ExampleProcess(*arguments) as second:
            await second.wait_for_output("waiting for the lock")
            await wait_until(lambda: count_backends(postgres, "query ~ 'try_advisory_lock'"))
            assert "finished" not in second.output
            assert await first.stop() == 0
            await second.wait_for_output("finished run")
            assert await second.stop() == 0
    assert postgres.sql("SELECT count(*) = max(run_number) FROM job_runs") == "t"
    assert "Traceback" not in first.output + second.output


class EventStream:
    """A client of server-sent events."""

    def __init__(self, response):
        self._lines = response.aiter_lines()
        self.last_id = None

    async def read_event(self, name):
        fields = {}
        async for line in self._lines:
            if line:
                key, _, value = line.partition(": ")
                fields[key] = value
            elif fields["event"] == name:
                self.last_id = fields.get("id", self.last_id)
                return json.loads(fields["data"])
        return None

    async def wait_for_state(self, state):
        while (current_state := await self.read_event("state")) != state:
            assert current_state is not None


async def test_aiohttp_example_recovers_from_database_restart(postgres, proxy):
    async with (
        ExampleProcess("aiohttp_app.py", proxy.dsn, "--port", 0) as app,
        create_http_client(await app.wait_for_url()) as http,
    ):
        async with http.stream("GET", "/events") as response:
            events = EventStream(response)
            await http.post("/messages", content="two\n\nlines")
            assert await events.read_event("message") == "two\n\nlines"

            proxy.refuse()
            await asyncio.to_thread(postgres.restart)
            await events.wait_for_state("reconnecting")
            postgres.sql("SELECT resilient.publish('board', 'while the app was disconnected')")
            proxy.heal()
            assert await events.read_event("message") == "while the app was disconnected"
            await events.wait_for_state("connected")

        proxy.cut_at("Query", containing="COMMIT", when="answered")
        for text in ("while the reader was disconnected", "last"):
            assert (await http.post("/messages", content=text)).status_code == 204
        for invalid_id in ("-1", "tea", "9" * 30):
            assert (
                await http.get("/events", headers={"Last-Event-ID": invalid_id})
            ).status_code == 400
        assert (await http.post("/messages", content="\0")).status_code == 400

        async with http.stream(
            "GET", "/events", headers={"Last-Event-ID": events.last_id}
        ) as resumed_response:
            events = EventStream(resumed_response)
            assert await events.read_event("message") == "while the reader was disconnected"
            assert await events.read_event("message") == "last"
            assert await app.stop() == 0
            assert await events.read_event("message") is None
    assert "Traceback" not in app.output
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_cache_example_recovers_from_database_restart(postgres, proxy):
    async with ExampleProcess("cache.py", proxy.dsn) as cache:
        await cache.wait_for_output("300, from the cache")
        postgres.sql("UPDATE prices SET cents = 310")
        await cache.wait_for_output("310, from the cache")

        proxy.refuse()
        await asyncio.to_thread(postgres.restart)
        postgres.sql("UPDATE prices SET cents = 320")  # This notification is lost.
        await cache.wait_for_output("unknown, the database is unavailable")
        proxy.heal()
        await cache.wait_for_output("320, from the cache")

        postgres.sql("TRUNCATE prices")
        await cache.wait_for_output("None, from the database")
        postgres.sql("INSERT INTO prices VALUES ('tea', 330)")
        await cache.wait_for_output("330, from the cache")
        assert await cache.stop() == 0
    assert "310" not in re.findall(r"tea: (\w+)", cache.output.partition("is unavailable")[2])
    assert "Traceback" not in cache.output
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_cache_example_does_not_store_value_invalidated_during_read(postgres, db):
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / "cache.py"))
    postgres.sql(example["SCHEMA"])
    postgres.sql(
        "ALTER TABLE prices RENAME TO stored;"
        "CREATE VIEW prices AS SELECT stored.* FROM stored, pg_advisory_xact_lock(1) AS held"
    )
    prices = example["PriceCache"](db)
    await prices.start()
    async with ResilientConnection(postgres.dsn) as lock_holder, lock_holder.transaction():
        await lock_holder.execute("SELECT pg_advisory_xact_lock(1)")
        blocked_read = asyncio.create_task(prices.get_price("tea"))
        await wait_until(lambda: count_backends(postgres, "wait_event = 'advisory'"))
        postgres.sql("UPDATE stored SET cents = 310")
        await wait_until(lambda: prices.invalidation_count)
    assert await blocked_read == (300, "database")
    assert await prices.get_price("tea") == (310, "database")
    assert await prices.get_price("tea") == (310, "cache")


async def test_worker_example_bills_each_order_once_across_restart_sigterm_and_sigkill(postgres):
    async def publish_order(cents):
        """Publish an order, and return the pid of the worker that billed it."""
        postgres.sql(f"SELECT resilient.publish('billing', '{json.dumps({'cents': cents})}')")
        return int((await workers.wait_for_output(rf"replica (\d+): billed {cents}\n"))[1])

    async with ExampleProcess("worker.py", postgres.dsn) as workers:
        await workers.wait_for_output("gave up on 'not JSON' at attempt 3")
        await workers.wait_for_output("billed 200")
        await wait_until(lambda: workers.output.count(": ready") == 3, EXAMPLE_TIMEOUT)

        await asyncio.to_thread(postgres.restart)
        os.kill(first_pid := await publish_order(1), signal.SIGTERM)
        await wait_until(lambda: not psutil.pid_exists(first_pid))
        os.kill(second_pid := await publish_order(2), signal.SIGKILL)
        third_pid = await publish_order(3)
        assert len({first_pid, second_pid, third_pid}) == 3
        assert await workers.stop() == 0
    assert postgres.sql("SELECT cents FROM invoices ORDER BY message_id") == "100\n200\n1\n2\n3"
    assert postgres.sql("SELECT payload FROM dead_letters") == "not JSON"
    assert postgres.sql("SELECT count(*) FROM resilient.readers WHERE held_until > now()") == "0"
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_pgqueuer_example_recovers_from_restart_and_lost_response(postgres, proxy):
    def enqueue_job(name):
        postgres.sql(
            "INSERT INTO pgqueuer (priority, status, entrypoint, payload) "
            f"VALUES (0, 'queued', 'greet', '{name}')"
        )

    async def wait_for_greeting(name):
        await worker.wait_for_output(f"hello, {name}")
        await wait_until(lambda: postgres.sql("SELECT count(*) FROM pgqueuer") == "0")

    async with ExampleProcess("pgqueuer_worker.py", proxy.dsn) as worker:
        await wait_for_greeting("world")

        proxy.refuse()
        await asyncio.to_thread(postgres.restart)
        enqueue_job("unnotified")
        proxy.heal()
        await wait_for_greeting("unnotified")
        # One query session, and the reconnected listen session.
        await wait_until(lambda: count_backends(postgres) == 2)

        proxy.cut_at("DataRow", containing="lost claim")
        enqueue_job("lost claim")
        await worker.wait_for_output("OutcomeUnknownError")
        await wait_for_greeting("lost claim")
        assert await worker.stop() == 0
    await wait_until(lambda: count_backends(postgres) == 0)


@pytest.mark.parametrize(
    ("name", "route"), [("fastapi_app.py", "/orders"), ("aiohttp_app.py", "/")]
)
async def test_web_example_without_dsn_starts_database_and_binds_given_port(name, route):
    with socket.create_server(("127.0.0.1", 0)) as port_socket:
        port = port_socket.getsockname()[1]
    async with (
        ExampleProcess(name, "--port", port) as app,
        create_http_client(await app.wait_for_url()) as http,
    ):
        assert http.base_url.port == port
        assert (await http.get(route)).status_code == 200
        assert await app.stop() in (0, -signal.SIGTERM)


@pytest.mark.parametrize(
    ("name", "ready_output", "expected_output"),
    [
        ("cache.py", "300, from the cache", "310, from the cache"),
        ("worker.py", "billed 200", "billed 5"),
        ("pgqueuer_worker.py", "hello, world", "hello, you"),
    ],
)
async def test_example_without_dsn_starts_database_and_prints_working_command(
    name, ready_output, expected_output
):
    async with ExampleProcess(name) as example:
        hint = (await example.wait_for_output("Try: (.*)"))[1]
        await example.wait_for_output(ready_output)
        subprocess.run(hint, shell=True, check=True, capture_output=True)
        await example.wait_for_output(expected_output)
        assert await example.stop() == 0


def test_examples_readme_lists_every_example():
    listed = set(re.findall(r"examples/(\w+\.py)", (EXAMPLES_DIRECTORY / "README.md").read_text()))
    assert listed == {path.name for path in EXAMPLES_DIRECTORY.glob("[!_]*.py")}
