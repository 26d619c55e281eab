"""Run mixed tasks on three workers while processes, connections and PostgreSQL fail.

Then audit a ledger that the tasks keep outside the database. Exits with 1 on a broken promise.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import django

from tests.chaos import ANYWHERE, BETWEEN_HOSTS, OF_A_PAIR, THROUGH_A_PROXY, UNDER_PATRONI
from tests.chaos.cluster import Cluster
from tests.chaos.network import Network
from tests.ledger import PATH_VARIABLE, Ledger
from tests.servers import NotInstalled


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--tasks", type=int, default=100_000, help="go on until so many are enqueued (%(default)s)")
    add("--short", dest="tasks", action="store_const", const=0, help="strike each fault once")
    add("--pace", type=int, default=300, help="tasks to enqueue a second (%(default)s)")
    add("--hosts", action="store_true", help="a network namespace for each worker; needs root")
    add("--cluster", action="store_true", help="hosts, and three nodes under Patroni and etcd")
    every = ANYWHERE + OF_A_PAIR + UNDER_PATRONI + THROUGH_A_PROXY + BETWEEN_HOSTS
    add("--faults", help=f"some of {', '.join(every)}")
    add("--dead-after", type=float, default=5, help="the workers' DEAD_AFTER (%(default)s)")
    add("--seed", type=int, default=0, help="decides the mix of tasks and the order of faults")
    add(
        "--break-fencing",
        action="store_true",
        help="let lost claims write, and succeed only if the audit finds duplicate effects",
    )
    options = parser.parse_args()
    if options.pace <= 0 or options.dead_after <= 0:
        parser.error("--pace and --dead-after must be above zero")
    options.hosts |= options.cluster
    known = [
        *ANYWHERE,
        *(UNDER_PATRONI if options.cluster else OF_A_PAIR),
        *(BETWEEN_HOSTS if options.hosts else THROUGH_A_PROXY),
    ]
    options.faults = options.faults.lower().replace(",", " ").split() if options.faults else known
    if not options.faults or not set(options.faults) <= set(known):
        parser.error(f"with these options, --faults takes {','.join(known)}")
    return options


def producers_database(cluster):
    """A site, too, must give up on a server that has vanished."""
    database = cluster.servers.database()
    keepalives = {"keepalives_idle": 2, "keepalives_interval": 1, "tcp_user_timeout": 5000}
    return database | {"OPTIONS": database["OPTIONS"] | keepalives | {"connect_timeout": 2}}


def main(options, folder):
    ledger = Ledger(folder / "ledger.jsonl")
    with (
        Network() if options.hosts else nullcontext() as network,
        Cluster(folder, network, has_patroni=options.cluster) as cluster,
    ):
        os.environ |= {
            "DJANGO_SETTINGS_MODULE": "tests.chaos.settings",
            "CHAOS_DATABASE": json.dumps(producers_database(cluster)),
            "CHAOS_DEAD_AFTER": str(options.dead_after),
            PATH_VARIABLE: str(ledger.path),
        }
        django.setup()
        from tests.chaos.run import run

        broken = run(cluster, ledger, options)
    if options.break_fencing:
        is_caught = bool(broken["duplicate effects of atomic tasks"])
        print(f"\nThe audit {'caught' if is_caught else 'MISSED'} the broken fencing.")
        return is_caught
    return not any(broken.values())


if __name__ == "__main__":
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that everything is removed.
    folder = Path(tempfile.mkdtemp(prefix="bgtasks-chaos-"))
    print(f"The ledger and the logs are in {folder}, and stay there if the run fails.\n")
    try:
        if not main(options, folder):
            sys.exit(1)
    except NotInstalled as reason:
        sys.exit(f"Cannot run: {reason}.")
    except KeyboardInterrupt:
        sys.exit(130)
    shutil.rmtree(folder)
