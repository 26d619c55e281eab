"""Three PostgreSQL nodes on hosts of their own, under Patroni and etcd, with HAProxy in front."""

import json
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psycopg

from tests.processes import Process
from tests.servers import ACCOUNT, find_program
from tests.waiting import wait_until

NODES = 3
# Every address is in the run's own namespaces, so no port can be taken.
POSTGRES_PORT, REST_PORT, ETCD_PORT, PROXY_PORT = 5432, 8008, 2379, 5000
ELECTION_TIMEOUT = 120

SHARED_SETTINGS = {
    "ttl": 20,
    "loop_wait": 1,
    "retry_timeout": 3,
    "synchronous_mode": True,
    "synchronous_mode_strict": True,
    "postgresql": {
        "use_pg_rewind": True,
        "parameters": {"max_connections": 200, "wal_log_hints": "on", "wal_keep_size": "2GB"},
    },
}

# It ends no session of a node that stops being the leader, so a worker has to move by itself.
HAPROXY = """
defaults
    mode tcp
    timeout connect 1s
    timeout check 1s
    timeout client 1h
    timeout server 1h
listen leader
    bind {address}:{port}
    option httpchk GET /primary
    default-server check port {rest_port} inter 500ms fall 2 rise 1
{servers}
"""

_http = build_opener(ProxyHandler({}))


class Node:
    """One host with Patroni, which runs its PostgreSQL."""

    def __init__(self, host, directory, log_path, etcd_address):
        self.host, self.log_path = host, log_path
        self.name = f"node-{host.number}"
        self.config_path = directory / f"{self.name}.yml"
        self.process = None
        endpoint = f"{host.address}:{POSTGRES_PORT}"
        rest = f"{host.address}:{REST_PORT}"
        config = {
            "scope": "chaos",
            "name": self.name,
            "restapi": {"listen": rest, "connect_address": rest},
            "etcd3": {"host": f"{etcd_address}:{ETCD_PORT}"},
            "bootstrap": {
                "dcs": SHARED_SETTINGS,
                "initdb": [{"encoding": "UTF8"}, {"locale": "C"}, "no-sync"],
            },
            "watchdog": {"mode": "off"},
            "postgresql": {
                "listen": endpoint,
                "connect_address": endpoint,
                "data_dir": str(directory / self.name),
                "bin_dir": str(find_program("postgres").parent),
                "pgpass": str(directory / f"{self.name}.pgpass"),
                "authentication": {
                    "superuser": {"username": "postgres"},
                    "replication": {"username": "replicator"},
                },
                "pg_hba": ["host all all samenet trust", "host replication all samenet trust"],
                "parameters": {"unix_socket_directories": "", "fsync": "off"},
                "basebackup": {"checkpoint": "fast"},
            },
        }
        self.config_path.write_text(json.dumps(config))

    def start(self):
        as_account = ["setpriv", f"--reuid={ACCOUNT}", "--regid=nogroup", "--clear-groups"]
        command = [*self.host.launcher, *as_account, find_program("patroni"), self.config_path]
        self.process = Process(command, self.log_path, cwd=self.config_path.parent)

    def kill(self):
        """End Patroni and PostgreSQL together, as a power cut does."""
        self.host.kill_all()
        self.process.wait()

    def ask(self, path, body=None):
        """Return the body of Patroni's answer, or None unless that is a success."""
        url = f"http://{self.host.address}:{REST_PORT}{path}"
        request = Request(url, body and json.dumps(body).encode())
        with suppress(OSError), _http.open(request, timeout=60 if body else 0.5) as response:
            return response.read()
        return None

    def takes_commits(self):
        """Whether it is the leader, and has the synchronous standby that a commit waits for."""
        query = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"
        url = f"postgres://postgres@{self.host.address}:{POSTGRES_PORT}/postgres"
        if self.ask("/primary"):
            with suppress(psycopg.OperationalError), psycopg.connect(url) as connection:
                return bool(connection.execute(query).fetchall())
        return False


class Patroni(ExitStack):
    """The cluster, in strict synchronous mode. etcd and HAProxy are on the network's hub."""

    def __init__(self, folder, network):
        super().__init__()
        self.folder, self.network = folder, network
        self.nodes = []

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def database(self):
        """Return an entry for `DATABASES` that names every node."""
        return {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "USER": "postgres",
            "HOST": ",".join(node.host.address for node in self.nodes),
            "PORT": POSTGRES_PORT,
            "OPTIONS": {"target_session_attrs": "read-write"},
        }

    def proxied_database(self):
        """Return an entry for `DATABASES` that names only the proxy."""
        return self.database() | {"HOST": self.network.address, "PORT": PROXY_PORT, "OPTIONS": {}}

    def wait_for_leader(self, *, other_than=None):
        def find():
            others = (node for node in self.nodes if node is not other_than)
            return next(filter(Node.takes_commits, others), None)

        return wait_until(find, ELECTION_TIMEOUT)

    def wait_until_whole(self):
        """Wait for a leader and two standbys that follow it, and return the leader."""
        leader = self.wait_for_leader()

        def is_whole():
            standbys = json.loads(leader.ask("/patroni") or "{}").get("replication", [])
            return [each["state"] for each in standbys] == ["streaming"] * (NODES - 1)

        wait_until(is_whole, ELECTION_TIMEOUT)
        wait_until(lambda: any(node.ask("/synchronous") for node in self.nodes))
        return leader

    def _start(self):
        directory = Path(tempfile.mkdtemp(prefix="bgtasks-patroni-"))
        self.callback(shutil.rmtree, directory)
        shutil.chown(directory, ACCOUNT)
        hub = self.network.address
        url = f"http://{hub}:{ETCD_PORT}"
        urls = ("--listen-client-urls", url, "--advertise-client-urls", url)
        self._run("etcd", "--data-dir", directory / "etcd", *urls)
        for _ in range(NODES):
            host = self.network.add_host()
            node = Node(host, directory, self.folder / f"node-{host.number}.log", hub)
            self.nodes.append(node)
            node.start()
            self.callback(node.kill)
        servers = [f"    server {n.name} {n.host.address}:{POSTGRES_PORT}" for n in self.nodes]
        config = HAPROXY.format(
            address=hub, port=PROXY_PORT, rest_port=REST_PORT, servers="\n".join(servers)
        )
        (directory / "haproxy.cfg").write_text(config)
        self.wait_until_whole()
        self._run("haproxy", "-db", "-f", directory / "haproxy.cfg")

    def _run(self, program, *arguments):
        command = [find_program(program), *arguments]
        self.enter_context(Process(command, self.folder / f"{program}.log"))
