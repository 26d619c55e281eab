"""Enqueues tasks from a view, which a WSGI server's call reaches."""

from wsgiref.util import setup_testing_defaults

from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path

from django_bgtasks import enqueue_many
from tests.hosts.sentry import tasks


def checkout(request):
    tasks.count_users.enqueue()
    tasks.charge.enqueue(7, "hunter" + "2", {"api_key": "hunter" + "3"})
    enqueue_many([tasks.refuse.prepare(), tasks.spin.prepare()])
    if hasattr(tasks, "divide"):
        tasks.divide.enqueue()
    return HttpResponse()


def count(request):
    tasks.count_users.enqueue()
    return HttpResponse()


urlpatterns = [path("checkout", checkout), path("count", count)]


@override_settings(ROOT_URLCONF=__name__)
def get(url):
    setup_testing_defaults(environ := {"PATH_INFO": url})
    response = get_wsgi_application()(environ, lambda status, headers: print(status))
    list(response)
    response.close()
