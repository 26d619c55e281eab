"""The harness: which database a run uses, and the fixtures for real processes and a browser."""

import os
import signal
import sys
from functools import partial

import pytest
from django.conf import settings
from django.db import connections
from django.test import TransactionTestCase

from django_bgtasks import registry
from django_bgtasks.worker import pollers
from tests import forking
from tests.commands import Commands
from tests.emptying import empty
from tests.ledger import PATH_VARIABLE, Ledger
from tests.processes import PYTHONPATH, Process
from tests.proxy import Proxy
from tests.servers import SERVERS, NotInstalled, PgBouncer, find_program
from tests.waiting import DEADLINE


def pytest_addoption(parser):
    parser.addoption(
        "--db",
        choices=["sqlite", *SERVERS],
        default="sqlite",
        help="The database to test on. A private server is started for the run.",
    )
    parser.addoption(
        "--require-all",
        action="store_true",
        help="Fail, rather than skip, a test that needs a program which is not installed.",
    )
    parser.addoption(
        "--no-forks",
        action="store_true",
        default=sys.platform != "linux",
        help="Start every command afresh, rather than fork it from a Python that has its imports.",
    )


def pytest_configure(config):
    if server := SERVERS.get(config.option.db):
        try:
            server.locate()
        except NotInstalled as reason:
            raise pytest.UsageError(f"Cannot test on {config.option.db}: {reason}.") from None
    # The engine must be known before Django is set up, so the settings are loaded only here.
    os.environ["BGTASKS_TEST_ENGINE"] = server.engine if server else "sqlite3"
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    assert settings.DATABASES
    # Or each of the hundreds of processes that tests start would compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPATH"] = PYTHONPATH
    # A terminated run then tears its fixtures down, and leaves no server behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_report_header(config):
    return f"database: {config.option.db}"


def belongs_on(database, item):
    if item.get_closest_marker("once") and database != "sqlite":
        return False
    return all(database in marker.args for marker in item.iter_markers("only_on"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[i for i in items if not belongs_on(config.option.db, i)])
    items[:] = [item for item in items if belongs_on(config.option.db, item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    lacks_program = call.excinfo and call.excinfo.errisinstance(NotInstalled)
    if lacks_program and not item.config.option.require_all:
        call.excinfo = pytest.CallInfo.from_call(
            lambda: pytest.skip(str(call.excinfo.value)), call.when
        ).excinfo
    report = yield
    if report.failed and (commands := getattr(item, "funcargs", {}).get("commands")):
        for process in commands.started:
            report.sections.append((f"Log of process {process.pid}", process.log[-20_000:]))
    return report


@pytest.fixture(scope="session")
def database_server(pytestconfig):
    """The run's own server, or None on SQLite. Each xdist worker has one to itself."""
    if server := SERVERS.get(pytestconfig.option.db):
        with server() as running:
            yield running
    else:
        yield None


@pytest.fixture(scope="session")
def django_db_modify_db_settings(database_server, tmp_path_factory):
    for alias, database in settings.DATABASES.items():
        if database_server:
            database.update(database_server.database())
            database["TEST"]["NAME"] = f"test_{alias}"
        else:
            # A file, so that other processes can open it.
            path = str(tmp_path_factory.mktemp("sqlite") / f"{alias}.sqlite3")
            database["NAME"] = database["TEST"]["NAME"] = path
            # Like the servers, it then survives the crash of any process, but not of the host.
            database["OPTIONS"]["init_command"] = "PRAGMA synchronous = OFF"


@pytest.fixture(scope="session", autouse=True)
def empty_in_place_of_flush():
    def empty_its_databases(test):
        for alias in test.databases:
            empty(connections[alias])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransactionTestCase, "_fixture_teardown", empty_its_databases)
        yield


@pytest.fixture(autouse=True)
def forget_what_a_test_declares():
    """A task, schedule or poller that stayed registered would run in every later test."""
    registry.discover()
    before = [(each, dict(each)) for each in (registry.by_name, pollers.by_name)]
    yield
    for each, contents in before:
        each.clear()
        each.update(contents)


@pytest.fixture
def restartable_server(database_server, transactional_db):
    """The server, for a test that stops or crashes it. It is up again for the next test."""
    yield database_server
    database_server.start()
    connections.close_all()


@pytest.fixture
def proxy(database_server):
    """A proxy to the server: `start_worker(database={"PORT": proxy.port})`."""
    with Proxy(database_server.port) as proxy:
        yield proxy


@pytest.fixture
def pgbouncer(database_server):
    """A transaction-mode pooler: `start_worker(database={"PORT": pgbouncer.port})`."""
    with PgBouncer(database_server) as pooler:
        yield pooler


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    path = tmp_path / "ledger.jsonl"
    path.touch()
    monkeypatch.setenv(PATH_VARIABLE, str(path))
    return Ledger(path)


@pytest.fixture(scope="session")
def fork_template(tmp_path_factory):
    link, theirs = forking.link_pair()
    backend = f"{settings.DATABASES['default']['ENGINE']}.base"
    command = [sys.executable, "-m", forking.__name__, theirs.fileno(), backend]
    log_path = tmp_path_factory.mktemp("template") / "log"
    # Should an import ever read the settings, it fails rather than fix them for every fork.
    env = {"DJANGO_SETTINGS_MODULE": ""}
    with link, Process(command, log_path, env=env, pass_fds=[theirs.fileno()]):
        theirs.close()
        yield forking.Template(link)


@pytest.fixture
def commands(request, transactional_db, ledger, tmp_path):
    """Starts processes on the test's databases, and kills what is left of them afterwards."""
    # The `once` tests take no short cut, so a start from nothing is tested too.
    afresh = request.config.option.no_forks or request.node.get_closest_marker("once")
    template = None if afresh else request.getfixturevalue("fork_template")
    commands = Commands(tmp_path, dict(os.environ), template)
    yield commands
    commands.close()


@pytest.fixture
def start_worker(commands):
    """`start_worker("--threads", 2, bgtasks={...})` starts `run_bgtasks`, and returns at once."""
    return partial(commands.start, "run_bgtasks")


@pytest.fixture
def manage(commands):
    """`manage("bgtasks", "status")` runs a command, and returns its `CompletedProcess`."""
    return commands.run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = find_program("chromium")
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        # Playwright keeps an event loop on this thread, which Django takes for async code.
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def browser_window(browser):
    """A window costs a second or two to open, so the tests of a module each get a tab in one."""
    with browser.new_context() as context:
        context.set_default_timeout(DEADLINE * 1000)
        context.new_page()  # Keeps it open.
        yield context


@pytest.fixture
def page(browser_window):
    browser_window.clear_cookies()
    with browser_window.new_page() as page:
        yield page
