"""The servers, and each client's proxies in front of them."""

from contextlib import ExitStack

from asyncpg_resilient.testing import FaultProxy, Postgres
from tests.pgbouncer import PgBouncer

SERVER_SETTINGS = {
    "wal_keep_size": "32MB",
    "max_wal_size": "64MB",
    "max_connections": 200,
    "authentication_timeout": "5s",  # A shutdown waits this long for a black-holed login.
}


class Cluster(ExitStack):
    """A primary that moves between two addresses at each promotion. All methods block."""

    def __init__(self) -> None:
        super().__init__()
        self.primary = self.enter_context(Postgres(settings=SERVER_SETTINGS))
        self.callback(lambda: self.primary.close())  # A promotion replaces `self.primary`.
        self._stopped_server = Postgres()  # It never starts, and reserves a port that refuses.
        self.callback(self._stopped_server.close)
        self.primary_index = 0  # The index of the primary's address in each network.
        self.networks: list[ClientNetwork] = []
        self._pooler_upstreams: list[FaultProxy] = []  # Between each pooler and the primary.

    def create_network(self, *, has_pooler: bool) -> ClientNetwork:
        pooler_dsn = None
        if has_pooler:
            self._pooler_upstreams.append(upstream := self.create_proxy(self.primary.dsn))
            pooler_dsn = self.enter_context(PgBouncer(upstream, "transaction")).dsn
        self.networks.append(network := ClientNetwork(self, pooler_dsn))
        self._retarget_secondary_address(self._stopped_server)
        return network

    def create_proxy(self, dsn: str) -> FaultProxy:
        return self.enter_context(FaultProxy(dsn))

    def reset_connections(self) -> None:
        """Release the sockets and backends of black-holed connections, and of the poolers."""
        for network in self.networks:
            for proxy in network.proxies:
                proxy.cut()
        for upstream in self._pooler_upstreams:
            upstream.cut()

    def add_standby(self) -> Postgres:
        """Start a synchronous standby. An asynchronous one may lose acknowledged writes."""
        standby = self.primary.standby()
        self._retarget_secondary_address(standby)
        self.primary.configure(synchronous_standby_names="*")
        self.primary.sql("CHECKPOINT")  # The checkpointer applies the setting.
        self.wait_for_standby()
        return standby

    def wait_for_standby(self) -> None:
        """Commit a transaction, which waits until the standby has all earlier WAL."""
        self.primary.sql("SELECT pg_logical_emit_message(true, 'soak', '')")

    def promote_standby(self, standby: Postgres) -> Postgres:
        """Make `standby` the primary. Return the former primary, which is not stopped."""
        for upstream in self._pooler_upstreams:
            upstream.refuse()
        standby.promote()
        for upstream in self._pooler_upstreams:
            upstream.retarget(standby.dsn)
            upstream.heal()
        former_primary, self.primary = self.primary, standby
        self.primary_index = 1 - self.primary_index
        former_primary._standbys.remove(standby)  # A server closes its standbys.
        return former_primary

    def remove_server(self, server: Postgres) -> None:
        server.crash()
        self._retarget_secondary_address(
            self._stopped_server
        )  # Another process may reuse the port.
        server.close()

    def _retarget_secondary_address(self, server: Postgres) -> None:
        for network in self.networks:
            network.proxies[1 - self.primary_index].retarget(server.dsn)


class ClientNetwork:
    """One client's path to the cluster: a proxy for each address, and one for its pooler."""

    def __init__(self, cluster: Cluster, pooler_dsn: str | None) -> None:
        self._cluster = cluster
        self.proxies = [cluster.create_proxy(cluster.primary.dsn) for _ in range(2)]
        hosts = ",".join(f"{proxy.host}:{proxy.port}" for proxy in self.proxies)
        self.multi_host_dsn = f"postgresql://postgres@{hosts}/postgres"
        self.has_pooler = pooler_dsn is not None
        if pooler_dsn is not None:
            self.proxies.append(cluster.create_proxy(pooler_dsn))

    @property
    def primary_proxy(self) -> FaultProxy:
        """The proxy that carries the client's queries."""
        return self.proxies[-1 if self.has_pooler else self._cluster.primary_index]

    def heal_proxies(self) -> None:
        for proxy in self.proxies:
            proxy.heal()
