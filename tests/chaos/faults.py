"""The faults. Each strikes the host on which an atomic task is half done, or the database."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import psutil
import psycopg
from django.db import connection

from tests.chaos import RESUME_WITHIN
from tests.chaos.tasks import hostage, hostage_ledger, large, poison
from tests.ledger import record
from tests.waiting import wait_until


class Faults:
    def __init__(self, cluster, producer, dead_after, seed):
        self.cluster, self.producer = cluster, producer
        self.dead_after = dead_after
        self.chance = random.Random(seed)

    def strike(self, name):
        self.hostage = hostage_ledger(self._enqueue(hostage))
        self.hostage.path.touch()
        held = self.hostage.wait_for("held")[-1]
        host = self.cluster.hosts[int(held.host)]
        record("fault", name=name, host=held.host)
        try:
            getattr(self, name.replace("-", "_"))(host)
        finally:
            self.hostage.record("let go")

    def kill_child(self, host):
        children = host.supervisor.children()
        record("killed", pids=[child.pid for child in children])
        signal_each(children, SIGKILL)

    def kill_supervisor(self, host):
        record("killed", pids=[child.pid for child in host.supervisor.children()])
        host.supervisor.stop(SIGKILL)
        host.start()

    def deploy(self, host):
        """The second signal skips the grace, which the hostage would sit out."""
        old = host.supervisor
        old.signal(SIGTERM)
        host.start()
        time.sleep(0.5)
        # If it has stopped already, this one may catch the interpreter on its way out.
        assert (code := old.stop()) in (0, -SIGTERM), f"A stopped worker exited with {code}."

    def poison(self, host):
        self._enqueue(poison)

    def large_arguments(self, host):
        """Tasks near the size limit arrive together, and a process dies among them."""
        text = "x" * 900_000
        wait_until(lambda: self.producer.enqueue(lambda batch: batch.add([large] * 40, text)))
        self.kill_child(host)

    def no_connections(self, host):
        """Another client takes every free connection, and those of half the workers' sessions."""
        params = connection.get_connection_params() | {"application_name": "greedy"}
        sessions = """SELECT pid FROM pg_stat_activity
            WHERE backend_type = 'client backend' AND application_name IN ('', 'bgtasks')"""
        with ExitStack() as taken:
            for each in self.cluster.hosts:
                taken.enter_context(cut_off(each))

            def take_one():
                with suppress(psycopg.OperationalError):
                    return taken.enter_context(psycopg.connect(**params, autocommit=True))

            first = wait_until(take_one)
            pids = first.execute(sessions).fetchall()
            while take_one():
                pass
            for pid in self.chance.sample(pids, len(pids) // 2):
                first.execute("SELECT pg_terminate_backend(%s, 1000)", pid)
                take_one()
            self.hostage.record("let go")
            time.sleep(self.dead_after / 2)

    def freeze_child(self, host):
        """Its supervisor vouches for it, so nothing may be taken over."""
        children = host.supervisor.children()
        signal_each(children, SIGSTOP)
        time.sleep(1.5 * self.dead_after)
        thaw(host, children)

    def freeze_host(self, host):
        with cut_off(host):
            host.supervisor.signal(SIGSTOP)
            host.supervisor.signal_all(SIGSTOP)
            self._wait_for_takeover(host)
            self.hostage.record("let go")
            # The children wake first, and get time to use the claims that they have lost.
            thaw(host, host.supervisor.descendants())
            time.sleep(1.5)
            host.supervisor.signal(SIGCONT)

    def crash_database(self, host):
        pair = self.cluster.servers
        pair.primary.kill()
        self.hostage.record("let go")
        # For long enough that every heartbeat looks stale afterwards.
        time.sleep(self.dead_after)
        pair.primary.start()
        pair.wait_for_standby()

    def fail_over(self, host):
        # No waiting for the standby to catch up: the commits in flight are the point.
        new_port = self.cluster.servers.standby.port
        for each in self.cluster.hosts:
            if each.proxy:
                each.proxy.target = new_port
        self.cluster.servers.fail_over()

    def switch_over(self, host):
        with self._new_leader() as old:
            assert old.ask("/switchover", {"leader": old.name}), "Patroni refused to switch over."

    def kill_leader(self, host):
        with self._new_leader() as old:
            old.kill()
        old.start()
        self.cluster.servers.wait_until_whole()

    def cut_off_leader(self, host):
        with self._new_leader() as old:
            old.host.partition()
        old.host.join()
        self.cluster.servers.wait_until_whole()

    def cut(self, host):
        host.proxy.cut()

    def lose_replies(self, host):
        """The server has done what it was asked, such as a claim or a commit, and nobody hears."""

        def on_reply(link, data):
            is_claim = b"tests.chaos.tasks" in data
            if self.chance.random() < (0.2 if is_claim or b"COMMIT" in data else 0.01):
                link.cut()

        with cut_off(host):
            host.proxy.on_reply = on_reply
            self.hostage.record("let go")
            time.sleep(2)
            host.proxy.on_reply = None

    def black_hole(self, host):
        with cut_off(host):
            host.proxy.black_hole()
            self._wait_for_takeover(host)
            host.proxy.restore()
            # The proxy answers keepalives for these. On a real network they would time out.
            for link in host.proxy.links():
                if link.silent:
                    link.cut()

    def partition(self, host):
        with cut_off(host):
            host.namespace.partition()
            self._wait_for_takeover(host)
            host.namespace.join()

    @contextmanager
    def _new_leader(self):
        """Yield the leader. Then wait for another, and for work to go on without the old one."""
        old = self.cluster.servers.wait_until_whole()
        self.hostage.record("let go")
        with ThreadPoolExecutor() as watcher:
            elected = watcher.submit(self._note_new_leader, old)
            yield old
            elected.result()
        time.sleep(2 * RESUME_WITHIN)

    def _note_new_leader(self, old):
        self.cluster.servers.wait_for_leader(other_than=old)
        record("new leader", hosts=[str(each.number) for each in self.cluster.hosts])

    def _enqueue(self, kind):
        """Return the number of a task that surely committed."""
        batch = wait_until(lambda: self.producer.enqueue(lambda batch: batch.add([kind])))
        return batch.entries[0]["number"]

    def _wait_for_takeover(self, host):
        def is_held_elsewhere():
            return any(int(each.host) != host.number for each in self.hostage.entries("held"))

        wait_until(is_held_elsewhere, timeout=60 + 3 * self.dead_after)


@contextmanager
def cut_off(host):
    """Tell the audit that the host's supervisor could not count on reaching the database."""
    since = time.time()
    yield
    record("cut off", host=str(host.number), since=since)


def thaw(host, processes):
    record("thawed", host=str(host.number))
    signal_each(processes, SIGCONT)


def signal_each(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
