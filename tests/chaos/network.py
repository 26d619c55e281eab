"""Hosts of their own: network namespaces on a bridge, with no route to anywhere else."""

import ctypes
import itertools
import os
import subprocess
from contextlib import ExitStack, suppress
from signal import SIGKILL

from tests.servers import NotInstalled, find_program

SUBNET = "10.77.0"


def ip(command):
    return subprocess.check_output([find_program("ip"), *command.split()])


class Namespace:
    """One host's place on the bridge."""

    def __init__(self, number, name, hub):
        self.number, self.name, self.hub = number, name, hub
        self.address = f"{SUBNET}.{10 + number}"
        # The words that run a command on this host.
        self.launcher = [find_program("ip"), "netns", "exec", name]

    def partition(self):
        """Drop the host's packets. Its link stays up, so neither end is told."""
        ip(f"-n {self.hub} link set port{self.number} nomaster")

    def join(self):
        ip(f"-n {self.hub} link set port{self.number} master switch")

    def kill_all(self):
        """End every process on this host."""
        while pids := ip(f"netns pids {self.name}").split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), SIGKILL)


class Network(ExitStack):
    """Entering it moves this process, and all that it starts, into the bridge's namespace."""

    address = f"{SUBNET}.1"

    def __enter__(self):
        if os.geteuid() != 0:
            raise NotInstalled("only root can make network namespaces")
        self._numbers = itertools.count()
        self.hub = self._add_namespace("database")
        with open(f"/run/netns/{self.hub}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                self.close()
                raise OSError(ctypes.get_errno(), "Could not enter the namespace")
        ip(f"-n {self.hub} link add name switch up type bridge")
        ip(f"-n {self.hub} address add {self.address}/24 dev switch")
        return self

    def add_host(self):
        number = next(self._numbers)
        host = Namespace(number, self._add_namespace(number), self.hub)
        ip(f"-n {self.hub} link add port{number} up type veth peer name eth0 netns {host.name}")
        ip(f"-n {host.name} address add {host.address}/24 dev eth0")
        ip(f"-n {host.name} link set eth0 up")
        host.join()
        return host

    def _add_namespace(self, label):
        name = f"bgtasks-chaos-{os.getpid()}-{label}"
        ip(f"netns add {name}")
        self.callback(ip, f"netns delete {name}")
        ip(f"-n {name} link set lo up")
        return name
