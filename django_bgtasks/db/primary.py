"""Finds the primary quickly where `HOST` lists the nodes of a PostgreSQL cluster.

The driver tries the nodes in order, so one that has vanished would delay every new connection.
"""

from collections.abc import Mapping
from itertools import cycle

from django.db.backends.base.base import BaseDatabaseWrapper

# The driver waits this long for each node, unless the project says otherwise. It allows no less.
_CONNECT_TIMEOUT = 2
# For each list of nodes, the host and port that this process last connected to.
_last_found: dict[str, tuple[str, str]] = {}


def try_last_primary_first(db: BaseDatabaseWrapper, options: Mapping[str, object]) -> None:
    """Have `db` begin with the node that last answered. `options` are the project's own."""
    hosts, ports = db.settings_dict["HOST"], str(db.settings_dict["PORT"] or "")
    if "," not in hosts or options.get("target_session_attrs") not in ("read-write", "primary"):
        return
    key, nodes = f"{hosts} {ports}", list(zip(hosts.split(","), cycle(ports.split(","))))
    connect = db.get_new_connection

    def get_new_connection(params: dict[str, object]) -> object:
        last = _last_found.get(key)
        ordered = sorted(nodes, key=lambda node: node != last)
        changes = {
            "host": ",".join(host for host, _ in ordered),
            "port": ",".join(port for _, port in ordered),
            "connect_timeout": options.get("connect_timeout", _CONNECT_TIMEOUT),
        }
        connection = connect(params | changes)
        _last_found[key] = connection.info.host, str(connection.info.port) if ports else ""
        return connection

    vars(db)["get_new_connection"] = get_new_connection
