"""Private database servers for the tests, the benchmarks and the chaos run.

Each lives in a temporary directory, on a free loopback port, for the length of a `with` block:

    with Postgres(durable=True, settings={"max_wal_size": "4GB"}) as server:
        server.create_database("shop")
        DATABASES = {"default": server.database("shop")}
"""

import importlib.util
import os
import random
import shutil
import signal
import socket
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tests.processes import Process
from tests.waiting import wait_until

LOOPBACK = "127.0.0.1"
# These servers refuse to run as root.
ACCOUNT = "nobody" if os.geteuid() == 0 else None


class NotInstalled(Exception):
    """This machine lacks a program or a driver. A test that meets this is skipped."""


def free_port():
    """Return an unused port below the range that outgoing connections take theirs from.

    So nothing takes it by chance while its server restarts.
    """
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port


def find_program(name):
    """Look on PATH, then where Debian keeps servers, newest PostgreSQL first."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join(map(str, [*os.get_exec_path(), *debian, "/usr/sbin"]))
    if found := shutil.which(name, path=path):
        return Path(found).resolve()
    raise NotInstalled(f"{name} is not installed")


class Server:
    """What all servers share. Unless `durable`, one survives its own crash but not the host's."""

    program: str
    driver: str
    driver_package: str
    engine: str
    scheme: str
    user: str
    default_database: str
    stop_signal = signal.SIGTERM

    def __init__(self, *, durable=False, settings=None, host=LOOPBACK):
        self.binary = self.locate()
        self.durable = durable
        self.settings = dict(settings or {})
        self.host = host
        self.port = free_port()
        self.process = None

    @classmethod
    def locate(cls):
        """Return the server's binary, or raise `NotInstalled`."""
        binary = find_program(cls.program)
        if not importlib.util.find_spec(cls.driver):
            raise NotInstalled(f"the {cls.driver_package} package is not installed")
        return binary

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix=f"bgtasks-{self.program}-"))
        self.data = self.directory / "data"
        try:
            if ACCOUNT:
                shutil.chown(self.directory, ACCOUNT)
            self.initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.kill()
        shutil.rmtree(self.directory)

    def initialise(self):
        raise NotImplementedError

    def arguments(self):
        raise NotImplementedError

    def connect(self, name=None):
        """Return a driver connection in autocommit mode."""
        raise NotImplementedError

    @property
    def running(self):
        return self.process is not None and self.process.running

    def start(self):
        """Start with the current `settings`, and wait until it answers."""
        if not self.running:
            self.process = self._spawn(self.binary, *self.arguments())
            wait_until(self._answers)

    def stop(self):
        """Shut down cleanly, ending every session."""
        self.process.stop(self.stop_signal)

    def kill(self):
        """Crash: the next start has to recover from the log."""
        if self.process:
            self.process.kill_all()

    def restart(self, *, unclean=False):
        self.kill() if unclean else self.stop()
        self.start()

    def execute(self, sql, parameters=None, *, database=None):
        """Run one statement on a connection of its own, and return its rows."""
        with closing(self.connect(database)) as connection, connection.cursor() as cursor:
            cursor.execute(sql, parameters)
            return list(cursor.fetchall()) if cursor.description else []

    def create_database(self, name):
        self.execute(f"CREATE DATABASE {name}")

    def database(self, name=None):
        """Return an entry for Django's `DATABASES`."""
        return {
            "ENGINE": f"django.db.backends.{self.engine}",
            "NAME": name or self.default_database,
            "USER": self.user,
            "HOST": self.host,
            "PORT": self.port,
        }

    def url(self, name=None):
        name = name or self.default_database
        return f"{self.scheme}://{self.user}@{self.host}:{self.port}/{name}"

    def _spawn(self, *command):
        return Process(command, self.directory / "log", cwd=self.directory, user=ACCOUNT)

    def _run(self, *command):
        with self._spawn(*command) as process:
            assert process.wait(timeout=180) == 0, process.log

    def _answers(self):
        assert self.running, f"{self.program} did not start:\n{self.process.log}"
        with suppress(importlib.import_module(self.driver).OperationalError):
            self.connect().close()
            return True


class SpeaksPostgres(Server):
    driver = driver_package = "psycopg"
    engine = "postgresql"
    scheme = user = default_database = "postgres"

    def connect(self, name=None):
        import psycopg

        return psycopg.connect(self.url(name), autocommit=True)


class Postgres(SpeaksPostgres):
    """Pass `standby_of=` a running server for a streaming replica of it."""

    program = "postgres"
    stop_signal = signal.SIGINT

    def __init__(self, *, standby_of=None, **options):
        super().__init__(**options)
        self.primary = standby_of

    def initialise(self):
        if self.primary:
            self._run(
                self.binary.with_name("pg_basebackup"),
                *("-D", self.data, "-d", self.primary.url()),
                *("--write-recovery-conf", "--checkpoint=fast", "--no-sync"),
            )
            return
        self._run(
            self.binary.with_name("initdb"),
            *("-D", self.data, "-U", self.user),
            *("--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"),
        )
        with (self.data / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet trust\nhost replication all samenet trust\n")

    def arguments(self):
        settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if self.durable else "off",
            # Its segments are then files under `data`, so a kill leaves none behind.
            **({} if self.durable else {"dynamic_shared_memory_type": "mmap"}),
            **self.settings,
        }
        return ["-D", self.data, *(f"--{name}={value}" for name, value in settings.items())]

    def kill(self):
        # Immediate shutdown: a crash as far as the data goes, but it frees its shared memory.
        if self.running:
            self.process.signal_all(signal.SIGCONT)
            self.process.stop(signal.SIGQUIT)
        super().kill()

    def promote(self):
        assert self.execute("SELECT pg_promote()") == [(True,)]


class PgBouncer(SpeaksPostgres):
    """A pooler in transaction mode, in front of every database of a running `Postgres`."""

    program = "pgbouncer"

    def __init__(self, postgres, **options):
        super().__init__(**options)
        self.postgres = postgres

    def initialise(self):
        settings = {
            "listen_addr": self.host,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "max_client_conn": 500,
            **self.settings,
        }
        lines = [
            "[databases]",
            f"* = host={self.postgres.host} port={self.postgres.port} user={self.postgres.user}",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in settings.items()),
        ]
        (self.directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def arguments(self):
        return ["pgbouncer.ini"]


class Pgpool(SpeaksPostgres):
    """pgpool-II in front of a running `Postgres`. It keeps a session for its next client."""

    program = "pgpool"
    stop_signal = signal.SIGINT

    def __init__(self, postgres, **options):
        super().__init__(**options)
        self.postgres = postgres

    def initialise(self):
        settings = {
            "backend_clustering_mode": "raw",
            "backend_hostname0": self.postgres.host,
            "backend_port0": self.postgres.port,
            "listen_addresses": self.host,
            "port": self.port,
            "pcp_listen_addresses": "",
            "pcp_port": free_port(),
            # The first was renamed in 4.4, and each version ignores the other's name.
            "socket_dir": self.directory,
            "unix_socket_directories": self.directory,
            "pcp_socket_dir": self.directory,
            "logdir": self.directory,
            "pid_file_name": self.directory / "pid",
            "pool_passwd": "",
            **self.settings,
        }
        lines = [f"{name} = '{value}'\n" for name, value in settings.items()]
        (self.directory / "pgpool.conf").write_text("".join(lines))
        (self.directory / "pcp.conf").touch()

    def arguments(self):
        return ["-n", "-f", self.directory / "pgpool.conf", "-F", self.directory / "pcp.conf"]

    def kill(self):
        # Only a shutdown frees its shared memory.
        if self.running:
            self.stop()
        super().kill()


class SpeaksMySQL(Server):
    driver, driver_package = "MySQLdb", "mysqlclient"
    engine = scheme = default_database = "mysql"
    user = "root"

    def connect(self, name=None):
        import MySQLdb

        name = name or self.default_database
        return MySQLdb.connect(
            host=self.host, port=self.port, user=self.user, database=name, autocommit=True
        )

    def arguments(self):
        settings = {
            "datadir": self.data,
            "tmpdir": self.directory,
            "socket": self.directory / "socket",
            "bind-address": self.host,
            "port": self.port,
            "max-connections": 300,
            "character-set-server": "utf8mb4",
            "innodb-flush-log-at-trx-commit": 1 if self.durable else 2,
            **self.settings,
        }
        return ["--no-defaults", *(f"--{name}={value}" for name, value in settings.items())]


class MariaDB(SpeaksMySQL):
    program = "mariadbd"

    def initialise(self):
        self._run(
            find_program("mariadb-install-db"),
            *("--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.directory}"),
            *("--auth-root-authentication-method=normal", "--skip-test-db"),
        )

    def arguments(self):
        return super().arguments() + ([] if self.durable else ["--debug-no-sync"])


class MySQL(SpeaksMySQL):
    program = "mysqld"

    @classmethod
    def locate(cls):
        binary = super().locate()
        if binary.name != cls.program:
            raise NotInstalled("the mysqld on PATH is MariaDB's")
        return binary

    def initialise(self):
        self._run(self.binary, "--no-defaults", "--initialize-insecure", f"--datadir={self.data}")

    def arguments(self):
        return [*super().arguments(), "--mysqlx=OFF", "--skip-log-bin"]


SERVERS = {"postgres": Postgres, "mariadb": MariaDB, "mysql": MySQL}
