import pytest

from django_bgtasks.models import Task

pytestmark = pytest.mark.once


def add_strict_policy(route):
    response = route.fetch()
    policy = {"content-security-policy": "default-src 'self'; img-src 'self' data:"}
    route.fulfill(response=response, headers=response.headers | policy)


def test_swagger_ui_enqueues_a_task_with_local_files_only(live_server, api, page):
    elsewhere, errors = [], []
    page.context.add_cookies(
        [{"name": "sessionid", "value": api.cookies["sessionid"].value, "url": live_server.url}]
    )
    page.on("request", lambda sent: sent.url.startswith(live_server.url) or elsewhere.append(sent))
    page.on("pageerror", lambda error: errors.append(error))
    page.route("**/docs", add_strict_policy)

    page.goto(f"{live_server.url}/api/v1/docs")
    page.get_by_text("Enqueue a task").click()
    page.get_by_role("button", name="Try it out").click()
    page.locator("select.examples-select-element").select_option("invoice")
    with page.expect_response("**/api/v1/tasks") as posted:
        page.get_by_role("button", name="Execute").click()

    assert posted.value.status == 201
    assert Task.objects.get().name == "invoice"
    assert (elsewhere, errors) == ([], [])


def test_the_docs_page_leads_to_a_login_and_back(live_server, admin_user, page):
    page.goto(f"{live_server.url}/api/v1/docs")
    page.get_by_label("Username").fill(admin_user.username)
    page.get_by_label("Password").fill("password")
    page.get_by_role("button", name="Log in").click()

    page.get_by_text("Enqueue a task").wait_for()
    assert page.url == f"{live_server.url}/api/v1/docs"


def test_the_projects_own_login_page_comes_first(client, settings):
    settings.LOGIN_URL = "/sign-in/"

    response = client.get("/api/v1/docs", headers={"Accept": "text/html"})

    assert response.url == "/sign-in/?next=/api/v1/docs"
