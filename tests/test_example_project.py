"""The example project, run with `manage.py` and used over HTTP, as a newcomer would."""

import csv
import json
import re
import signal
import socket
import threading
from urllib.error import HTTPError

import pytest

from example_project.catalogue import Catalogue
from tests.example_site import ExampleSite, Visitor
from tests.proxy import Proxy
from tests.waiting import DEADLINE, wait_until

CREATE_DATA = "from example_project.library import samples; user = samples.create_data()"


@pytest.fixture(scope="module")
def demo(tmp_path_factory, database_server):
    with ExampleSite(tmp_path_factory.mktemp("demo"), database_server) as site:
        site.start_demo()
        yield site


@pytest.fixture(scope="module")
def visitor(demo):
    return Visitor(demo).log_in(demo.username, demo.password)


@pytest.fixture
def site(tmp_path, database_server):
    with ExampleSite(tmp_path, database_server) as site:
        yield site


def test_an_email_is_sent(demo, visitor):
    visitor.post("/email/", to="someone@example.com")

    visitor.reload_until("Sent to someone@example.com.")
    assert demo.sent_mail().count("To: someone@example.com") == 1


def test_a_bad_address_is_refused_by_the_form(visitor):
    assert "Enter a valid email address" in visitor.post("/email/", to="someone")


@pytest.mark.once
def test_the_clean_up_deletes_old_visits_only(demo, visitor):
    visitor.post("/cleanup/")

    visitor.reload_until("older than 30 days")
    age = "print((timezone.now() - Visit.objects.earliest('at').at).days)"
    assert demo.shell(f"from django.utils import timezone; {age}") == "29"


def test_the_clean_up_is_scheduled_nightly(visitor):
    visitor.get("/admin/django_bgtasks/schedule/")

    assert "03:00" in visitor.reload_until("delete_old_data")


def log_in(page, demo):
    page.get_by_label("Username").fill(demo.username)
    page.get_by_label("Password").fill(demo.password)
    page.get_by_role("button", name="Log in").click()


@pytest.mark.once
def test_a_report_offers_its_download_and_is_found_again(demo, page):
    page.goto(demo.url)
    log_in(page, demo)
    page.get_by_role("button", name="Make report").click()

    with page.expect_download() as download:
        page.get_by_role("link", name="Download books.csv").click()

    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert len({row["title"] for row in rows}) == 1000
    address = page.url
    page.get_by_role("link", name="Back").click()
    page.get_by_role("link", name=f"Report {address.split('/')[-2]}", exact=True).click()
    page.get_by_role("link", name="Download books.csv").wait_for()

    for path in demo.directory.glob("media/reports/*"):
        path.unlink()
    assert page.goto(f"{address}download/").status == 404
    page.goto(address)
    page.get_by_text("file is gone").wait_for()


@pytest.mark.once
def test_a_button_pressed_after_the_session_expired_leads_to_a_login_and_back(demo, page):
    page.goto(demo.url)
    log_in(page, demo)
    page.get_by_role("button", name="Log out").wait_for()
    page.context.clear_cookies(name="sessionid")

    page.get_by_role("button", name="Summarise").click()
    log_in(page, demo)
    page.get_by_text("Nothing was started").wait_for()

    page.get_by_role("button", name="Log out").click()
    page.get_by_label("Username").wait_for()
    page.goto(demo.url)
    assert "/login/" in page.url


@pytest.mark.once
def test_the_clean_up_refuses_days_that_would_delete_everything(demo):
    outcomes = demo.shell(
        "from example_project.library.tasks.cleanup import delete_old_data;"
        f"tasks = [delete_old_data.enqueue(days).join({DEADLINE}) for days in (-1, 0)];"
        "print(*(task.status for task in tasks), Visit.objects.count() > 200)"
    )

    assert outcomes == "failed failed True"


@pytest.mark.once
def test_the_charts_hold_only_what_really_ran(demo):
    assert (
        demo.shell(
            "from datetime import timedelta;"
            "began = User.objects.earliest('date_joined').date_joined - timedelta(hours=1);"
            "print(Tally.objects.filter(period__gte=0, start__lt=began).count())"
        )
        == "0"
    )


@pytest.mark.once
def test_a_report_and_a_task_are_shown_to_their_owner_only(demo, visitor):
    visitor.post("/reports/")
    visitor.reload_until("Download books.csv")
    paths = [visitor.path, f"{visitor.path}download/"]
    visitor.post("/summary/")
    paths.append(visitor.path)
    demo.shell("print(User.objects.create_user('stranger', password='secret'))")
    stranger = Visitor(demo).log_in("stranger", "secret")

    for path in paths:
        assert visitor.get(path)
        with pytest.raises(HTTPError, match="404"):
            stranger.get(path)


def test_the_summary_adds_up_every_shelf(visitor):
    visitor.post("/summary/")

    assert "1,000 books with" in visitor.reload_until("on 5 shelves")


@pytest.mark.once
def test_a_reservation_waits_until_its_book_is_collected(demo, visitor):
    visitor.post("/reserve/")
    visitor.reload_until('data-status="waiting"')

    visitor.post(f"{visitor.path}collect/")

    assert "Collect the book" not in visitor.reload_until("Lent “")
    assert demo.sent_mail().count("Subject: Ready to collect") == 1
    assert demo.sent_mail().count("Subject: Your loan") == 1


@pytest.mark.once
def test_a_campaign_ends_after_its_runs(demo, visitor):
    page = visitor.post("/campaign/", runs=2, seconds=1)

    name = re.search(r"campaign-\w+", page)[0]
    finished = f"Schedule.objects.filter(name={name!r}, status='finished')"
    assert demo.shell(f"print(wait_until({finished}.first).run_count)") == "2"
    wait_until(lambda: "Subject: This week's books" in demo.sent_mail())


@pytest.mark.once
def test_a_file_dropped_in_the_folder_is_imported_whole_or_not_at_all(demo):
    heading = "owner,title,genre,pages\n"
    inbox = demo.directory / "inbox"
    (inbox / "good.csv").write_text(f"{heading}north-branch,Dropped, Poetry ,80\n")
    (inbox / "bad.csv").write_text(f"{heading}north-branch,Half,poetry,80\nnobody,Lost,poetry,1\n")

    imports = "Task.objects.filter(title__startswith='Import').order_by('title')"
    outcomes = demo.shell(
        f"wait_until(lambda: {imports}.exclude(finished_at=None).count() == 2);"
        f"bad, good = {imports}; print(good.status, bad.status, repr(bad.error.message))"
    )
    assert re.match(r"succeeded failed .*bad.csv, line 3. owner:", outcomes)
    assert demo.shell("print(*Book.objects.filter(title__in=['Dropped', 'Half']))") == "Dropped"
    assert not list(inbox.iterdir())


def test_the_dashboard_has_something_to_show_at_once(visitor):
    visitor.get("/admin/django_bgtasks/")

    for text in ("is not an email address", "exports", "mail", "reports"):
        assert visitor.reload_until(text)


def test_the_api_is_mounted_behind_the_login(demo, visitor):
    assert json.loads(visitor.get("/api/v1/tasks"))["results"]
    assert "swagger" in visitor.get("/api/v1/docs")
    with pytest.raises(HTTPError, match=r"40[13]"):
        Visitor(demo).get("/api/v1/tasks")


@pytest.mark.once
def test_ctrl_c_ends_the_whole_demo_and_the_next_has_a_new_password(site):
    passwords = set()
    for _ in range(2):
        demo = site.start_demo()
        visitor = Visitor(site).log_in(site.username, site.password)
        visitor.post("/summary/")
        visitor.reload_until("1,000 books with")
        passwords.add(site.password)

        demo.signal_group(signal.SIGINT)

        assert demo.wait() == 0
        wait_until(lambda demo=demo: not demo.survivors())
    assert len(passwords) == 2


@pytest.mark.once
def test_the_demo_names_a_port_that_is_taken(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        demo = site.start("demo", "--port", taken.getsockname()[1])

        assert demo.wait() == 1
    assert "Choose another with --port" in demo.log


@pytest.mark.once
def test_the_example_passes_its_checks_and_needs_no_new_migration(site):
    site.run("migrate")

    assert "no issues" in site.run("check", "--database=default", "--fail-level=WARNING")
    assert "No changes detected" in site.run("makemigrations", "--check", "--dry-run")


@pytest.mark.only_on("postgres")
def test_no_account_makes_more_than_two_calls_at_once_across_workers(site):
    with Catalogue(failure_rate=0, delay=0.02).in_background() as catalogue:
        site.env["CATALOGUE_URL"] = catalogue.url
        site.run("migrate")
        site.shell(
            f"{CREATE_DATA}; from example_project.library.tasks.prices import start_pricing;"
            # A second check joins the one that is under way.
            "[start_pricing(user, books=8) for user in [*User.objects.all()] * 2]"
        )
        site.start("run_bgtasks")
        site.start("run_bgtasks")

        totals = "Task.objects.filter(title='Price check')"
        results = site.shell(f"print([task.join({DEADLINE}).result for task in {totals}])")

    assert results.count("Priced 8 books") == 4
    assert len(catalogue.most_calls_at_once) == 4
    assert max(catalogue.most_calls_at_once.values()) == 2


@pytest.mark.once
def test_a_small_stocktake_does_not_wait_behind_a_large_one(site):
    catalogue = site.enter_context(Catalogue(failure_rate=0, delay=0.02).in_background())
    site.env |= {"CATALOGUE_URL": catalogue.url, "WORKER_THREADS": "2"}
    site.run("migrate")
    site.start("run_bgtasks")

    ahead = site.shell(
        f"{CREATE_DATA}; from example_project.library.tasks.stock import start_stocktake;"
        "small = samples.create_account('small', books=3); start_stocktake(user);"
        f"total = start_stocktake(small).join({DEADLINE});"
        "counts = Task.objects.filter(queue_name='stock', status='succeeded');"
        "print(total.status, counts.filter(finished_at__lt=total.finished_at).count() < 1000)"
    )

    assert ahead == "succeeded True"


class SlowRatings(Catalogue):
    """Gives the first ratings, and the rest only once it is told to."""

    def __init__(self):
        super().__init__(failure_rate=0, delay=0)
        self.turns = threading.Semaphore(1)

    def answer(self, method, path):
        self.turns.acquire(timeout=DEADLINE)
        return super().answer(method, path)


@pytest.mark.once
def test_the_reports_bar_moves_while_it_is_made(site):
    catalogue = site.enter_context(SlowRatings().in_background())
    site.env["CATALOGUE_URL"] = catalogue.url
    site.run("migrate")
    site.start("run_bgtasks")

    percent = site.shell(
        f"{CREATE_DATA}; from example_project.library.tasks.reports import build_report;"
        "task = build_report.enqueue(user.reports.create());"
        "print(wait_until(Progress.objects.filter(task=task, done__gt=0).first).percent)"
    )

    catalogue.turns.release(100)
    assert percent == "5.0"


class StallingCatalogue(Catalogue):
    """Takes every 200th book but never says so: the worst moment for an interruption."""

    def __init__(self):
        super().__init__(failure_rate=0.004, delay=0, seed=1)
        self.stalls_left = [200, 400, 600, 800]
        self.stalled = threading.Semaphore(0)
        self.closed = threading.Event()

    @property
    def received(self):
        [books] = self.exports.values()  # One export, however often the task starts.
        return books

    def answer(self, method, path):
        answer = super().answer(method, path)
        if self.exports and self.stalls_left[:1] == [len(set(self.received))]:
            self.stalls_left.pop(0)
            self.stalled.release()
            self.closed.wait()
        return answer

    def repeats_at_next_stall(self):
        assert self.stalled.acquire(timeout=DEADLINE)
        return len(self.received) - len(set(self.received))

    def shutdown(self):
        self.closed.set()
        super().shutdown()


@pytest.mark.only_on("postgres")
def test_the_export_repeats_one_book_for_each_kill_network_drop_and_deploy(site):
    catalogue = site.enter_context(StallingCatalogue().in_background())
    network = site.enter_context(Proxy(catalogue.server_port))
    site.env |= {
        "CATALOGUE_URL": f"http://{network.host}:{network.port}",
        "WORKER_GRACE": "0.2",
        "WORKER_DEAD_AFTER": "3",
    }
    site.run("migrate")
    task_id = site.shell(
        f"{CREATE_DATA}; from example_project.library.tasks.export import export_library;"
        "print(export_library.enqueue(user).pk)"
    )
    worker = site.start("run_bgtasks")

    assert catalogue.repeats_at_next_stall() == 0
    for child in worker.children():
        child.kill()

    assert catalogue.repeats_at_next_stall() == 1
    network.cut()

    assert catalogue.repeats_at_next_stall() == 2
    assert worker.stop() == 0
    worker = site.start("run_bgtasks")

    assert catalogue.repeats_at_next_stall() == 3
    worker.kill_all()  # The whole host, this time.
    site.start("run_bgtasks")

    result = site.shell(f"print(Task.objects.get(pk={task_id}).join({DEADLINE}).result)")
    assert result == "Exported 1000 books."
    assert len(set(catalogue.received)) == 1000
    assert len(catalogue.received) == 1004
    assert catalogue.failures > 0
