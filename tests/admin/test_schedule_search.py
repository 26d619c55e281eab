import pytest

from tests.store.schedules.making import make

# PostgreSQL folds case by its locale, and that of the test server knows only ASCII.
pytestmark = pytest.mark.only_on("sqlite", "mariadb", "mysql")


@pytest.fixture(autouse=True)
def schedules(db):
    make("Émile Report")
    make("report for émile")
    make("other")


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("REPORT émile", {"Émile Report", "report for émile"}),
        ('"émile report"', {"Émile Report"}),
        ("OTHER Echo", {"other"}),
        ("%", set()),
    ],
)
def test_the_admin_finds_schedules_whatever_the_case(admin_client, typed, found):
    page = admin_client.get("/admin/django_bgtasks/schedule/", {"q": typed})

    assert {row.name for row in page.context["cl"].result_list} == found


def test_the_api_finds_schedules_whatever_the_case(admin_client, settings):
    settings.ROOT_URLCONF = "tests.api.urls"
    page = admin_client.get("/api/v1/schedules", {"search": "ÉMILE"}).json()

    assert [row["name"] for row in page["results"]] == ["Émile Report", "report for émile"]
