"""What the faults strike: the database's servers, and the workers' hosts."""

import json
import sys
from contextlib import ExitStack

from tests.chaos.patroni import Patroni
from tests.processes import Process
from tests.proxy import Proxy
from tests.servers import LOOPBACK, Postgres
from tests.waiting import wait_until

REPLICATION = {"synchronous_standby_names": "*", "wal_retrieve_retry_interval": "100ms"}


class Pair:
    """A primary that confirms no commit before its standby has it."""

    def __init__(self, address):
        self.address = address
        self.primary = self.standby = None

    def __enter__(self):
        self.primary = Postgres(host=self.address, settings=REPLICATION).__enter__()
        try:
            self.add_standby()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        for server in filter(None, (self.primary, self.standby)):
            server.__exit__()

    def database(self):
        """Return an entry for `DATABASES` that finds whichever of the two is the primary."""
        return self.primary.database() | {
            "HOST": f"{self.address},{self.address}",
            "PORT": f"{self.primary.port},{self.standby.port}",
            "OPTIONS": {"target_session_attrs": "read-write"},
        }

    def add_standby(self, port=None):
        standby = Postgres(host=self.address, settings=REPLICATION, standby_of=self.primary)
        standby.port = port or standby.port
        self.standby = standby.__enter__()
        self.wait_for_standby()

    def wait_for_standby(self):
        query = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync' AND state='streaming'"
        wait_until(lambda: self.primary.execute(query))

    def fail_over(self):
        """Lose the primary with its disk. A new standby takes its port."""
        lost, self.primary, self.standby = self.primary, self.standby, None
        lost.__exit__()
        self.primary.promote()
        self.add_standby(lost.port)


class Host:
    """Keeps one `run_bgtasks` going, either behind a proxy or in a network namespace."""

    def __init__(self, number, log_path, database, *, namespace=None, proxy=None, env=None):
        self.number, self.log_path = number, log_path
        self.namespace, self.proxy = namespace, proxy
        launcher = namespace.launcher if namespace else ()
        self.command = [*launcher, sys.executable, "-m", "django", "run_bgtasks"]
        self.env = {"CHAOS_HOST": str(number), "CHAOS_DATABASE": json.dumps(database), **env}
        self.started = []

    @property
    def supervisor(self):
        return self.started[-1]

    def start(self):
        self.started.append(Process(self.command, self.log_path, env=self.env))

    def close(self):
        for process in self.started:
            process.kill_all()


class Cluster(ExitStack):
    """The workers' hosts, and their `servers`: a `Pair`, or three nodes under `Patroni`."""

    def __init__(self, folder, network=None, *, has_patroni=False):
        super().__init__()
        self.folder, self.network, self.has_patroni = folder, network, has_patroni
        self.hosts = []

    def __enter__(self):
        if self.has_patroni:
            servers = Patroni(self.folder, self.network)
        else:
            servers = Pair(self.network.address if self.network else LOOPBACK)
        self.servers = self.enter_context(servers)
        return self

    def add_host(self, env):
        number = len(self.hosts)
        if self.network:
            is_proxied = self.has_patroni and number % 2
            database = self.servers.proxied_database() if is_proxied else self.servers.database()
            way = {"namespace": self.network.add_host()}
        else:
            proxy = self.enter_context(Proxy(self.servers.primary.port))
            database = self.servers.primary.database() | {"PORT": proxy.port}
            way = {"proxy": proxy}
        host = Host(number, self.folder / f"host-{number}.log", database, env=env, **way)
        self.hosts.append(host)
        self.callback(host.close)
        host.start()
