"""What reaches Sentry, from whichever major version of its SDK is installed."""

import gzip
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version

import django
import pytest

from django_bgtasks.models import Task
from tests.waiting import wait_until

pytestmark = pytest.mark.once

# Version 3 always streams its spans, and version 2 if it is asked to.
STREAMING = {"trace_lifecycle": "stream"} if version("sentry-sdk").startswith("2.") else {}


class Inbox(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "br":
            body = pytest.importorskip("brotli").decompress(body)
        elif self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        _, *lines = map(json.loads, body.splitlines())
        self.server.items += zip([each["type"] for each in lines[::2]], lines[1::2], strict=True)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args):
        pass


class Sentry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Inbox)
        self.items = []

    def env(self, **options):
        options["dsn"] = f"http://key@127.0.0.1:{self.server_port}/1"
        settings = "tests.hosts.sentry.settings"
        return {"DJANGO_SETTINGS_MODULE": settings, "SENTRY_OPTIONS": json.dumps(options)}

    def of(self, kind):
        return [item for each, item in self.items if each == kind]

    def roots(self):
        """Return the name, trace and success of each transaction or root span."""
        found = [
            (each["transaction"], each["contexts"]["trace"]) for each in self.of("transaction")
        ]
        spans = [span for batch in self.of("span") for span in batch["items"]]
        found += [(span["name"], span) for span in spans if span["is_segment"]]
        return [(short(name), span["trace_id"], span["status"] == "ok") for name, span in found]


def short(name):
    return name.removeprefix("tests.hosts.sentry.tasks.")


@pytest.fixture
def sentry():
    with Sentry() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def work(start_worker, env):
    worker = start_worker("--processes", 1, "--threads", 1, env=env)
    wait_until(lambda: not Task.objects.filter(finished_at=None).exists())
    assert worker.stop() == 0, worker.log
    return worker.log


@pytest.mark.parametrize("options", [{}, STREAMING] if STREAMING else [{}], ids=str)
def test_each_attempt_is_traced_and_each_final_failure_is_one_event(
    sentry, manage, start_worker, options
):
    env = sentry.env(traces_sample_rate=1, **options)
    code = "from tests.hosts.sentry.request import get; get('/checkout'); get('/count')"
    run = manage("shell", "--verbosity", 0, "--command", code, env=env)
    assert run.stdout.splitlines() == ["200 OK"] * 2, run.stderr
    [trace] = [trace for name, trace, _ in sentry.roots() if name == "/checkout"]
    sentry.items.clear()

    work(start_worker, env)

    failing = ["charge", "refuse", "spin", *(["divide"] if django.VERSION >= (6,) else [])]
    # The worker's own queries are not among them, and the two unique calls became one.
    assert Counter(sentry.roots()) == Counter(
        [("count_users", trace, True), *((name, trace, False) for name in ["charge", *failing])]
    )
    assert sorted(short(each["transaction"]) for each in sentry.of("event")) == sorted(failing)
    events = {short(each["transaction"]): each for each in sentry.of("event")}
    chains = {
        name: [e["type"] for e in each["exception"]["values"]] for name, each in events.items()
    }
    assert chains["charge"] == ["ConnectionError", "ValueError"]
    assert (chains["refuse"], chains["spin"][-1]) == (["Fail"], "TaskTimeout")
    for name, own in ("charge", "charging"), ("refuse", "refusing"):
        crumbs = [each["message"] for each in events[name]["breadcrumbs"]["values"]]
        assert [each for each in crumbs if each in ("counting", "charging", "refusing")] == [own]
        assert events[name]["contexts"]["trace"]["trace_id"] == trace
        assert events[name]["exception"]["values"][-1]["mechanism"]["handled"] is False
        assert events[name]["tags"]["region"] == "north"
    assert "hunter2" not in str(sentry.items)
    assert "hunter3" not in str(sentry.items)


def test_a_crash_and_a_killed_timeout_are_one_event_each(sentry, manage, start_worker):
    env = sentry.env()
    code = (
        "from tests.hosts.sentry.tasks import *; crash.enqueue(); hang.using(run_after=1).enqueue()"
    )
    manage("shell", "--command", code, env=env).check_returncode()

    log = work(start_worker, env)

    assert ", in hang\n" in log
    assert ", in hang" in str([each["extra"].get("traceback") for each in sentry.of("event")])
    assert sorted(
        (each["transaction"], each["exception"]["values"][-1]["type"])
        for each in sentry.of("event")
    ) == sorted(Task.objects.values_list("name", "error_type"))
    assert len(sentry.of("event")) == 2


def test_an_idle_worker_sends_nothing(sentry, manage):
    run = manage("run_bgtasks", "--burst", env=sentry.env(traces_sample_rate=1, **STREAMING))

    assert (run.returncode, sentry.items) == (0, [])


def test_sqlite_keeps_its_safe_transaction_mode(sentry, manage, tmp_path):
    code = (
        "from django.db import connection, transaction; connection.cursor().execute('SELECT 1');"
        "connection.connection.set_trace_callback(print); transaction.atomic(lambda: None)()"
    )
    sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db"), "OPTIONS": {}}

    run = manage("shell", "--command", code, env=sentry.env(), database=sqlite)

    assert "BEGIN IMMEDIATE" in run.stdout, run.stderr


def test_a_project_without_sentry_imports_none_of_it(manage):
    code = (
        "import sys; from django_bgtasks.testing import run_tasks;"
        "from tests.testapp.tasks.basics import echo; echo.enqueue(1);"
        "print(run_tasks(), [name for name in sys.modules if 'sentry' in name])"
    )

    assert manage("shell", "--verbosity", 0, "--command", code, env={}).stdout == "1 []\n"
