from django.http import HttpResponse
from django.urls import path

from tests.testapp.tasks.basics import echo


def order(request):
    task = echo.enqueue()
    if request.GET.get("then") == "fail":
        raise RuntimeError
    if request.GET.get("then") == "join":
        task.join()
    return HttpResponse(str(task.pk))


urlpatterns = [path("order/", order)]
