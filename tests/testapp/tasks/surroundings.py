"""Tasks that report where they run: the process, the thread and the connection."""

import asyncio
import socket
import threading
from urllib.request import ProxyHandler, build_opener

import psutil
from asgiref.sync import sync_to_async
from django.db import connection, transaction

from django_bgtasks import background_task, current_task
from tests.ledger import record, wait_for
from tests.testapp.models import Note
from tests.testapp.tasks.basics import note_failure


@background_task
def process():
    """Return whether this is the main thread, and the command line of the process."""
    return threading.current_thread() is threading.main_thread(), psutil.Process().cmdline()


@background_task(retries=0)
def fetch(url):
    with build_opener(ProxyHandler({})).open(url) as page:
        return page.status


def query_and_name_the_thread():
    Note.objects.count()
    return threading.get_ident()


@background_task(retries=0)
async def threads_of_two_queries():
    first = await sync_to_async(query_and_name_the_thread)()
    await asyncio.sleep(0.01)
    return first, await sync_to_async(query_and_name_the_thread)()


@background_task(retries=0)
async def blocked_sync_call():
    await sync_to_async(lambda: (record("blocked"), wait_for("unblock")))()


@background_task(atomic=True, retries=0)
def atomic_echo(value):
    return value


def keepalives():
    """Return after how many silent seconds the client, and the server, would probe the link."""
    with connection.cursor() as cursor:
        cursor.execute("SHOW tcp_keepalives_idle")
        [servers] = cursor.fetchone()
    with socket.socket(fileno=socket.dup(connection.connection.fileno())) as link:
        return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE), int(servers)


@background_task(atomic=True, retries=0)
def keepalives_when_atomic():
    return keepalives()


@background_task(retries=0)
def keepalives_at_a_checkpoint():
    with transaction.atomic():
        # From here to the commit, the task's row is locked.
        current_task().checkpoint(1)
        return keepalives()


@background_task(retries=0)
def encrypted_session():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pid, ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
        return psutil.Process().pid, *cursor.fetchone()


@background_task(on_crash="fail", concurrency=1, on_failure=note_failure)
def watched(gate=None):
    record("start", label="watched")
    if gate:
        wait_for(gate)
