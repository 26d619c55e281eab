"""Defines the admin's pages for queues."""

from functools import partial

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.translation import gettext as _

from django_bgtasks import validators
from django_bgtasks.admin.base import BaseAdmin, require_permissions
from django_bgtasks.admin.dashboard import by_urgency
from django_bgtasks.store import queues
from django_bgtasks.store.reports import overview

_PAGE_SIZE = 50


class QueueAdmin(BaseAdmin):
    """Lists the queues, and pauses and resumes them."""

    def get_urls(self) -> list[URLPattern]:
        return [
            self.path("", self.list_view, "changelist"),
            self.post_path("pause/", partial(self.pause_view, paused=True), "pause"),
            self.post_path("resume/", partial(self.pause_view, paused=False), "resume"),
            self.path("<path:name>/change/", self.detail_view, "change"),
        ]

    def list_view(self, request: HttpRequest) -> HttpResponse:
        paginator = Paginator(by_urgency(overview.queues()), _PAGE_SIZE)
        page = paginator.get_page(request.GET.get("page"))
        return self.render(request, "queues.html", title=_("Queues"), queues=page)

    def detail_view(self, request: HttpRequest, name: str) -> HttpResponse:
        """Redirect to the list. A queue has no page, but the admin's log links to one."""
        return HttpResponseRedirect(self.url("queue_changelist"))

    def pause_view(self, request: HttpRequest, paused: bool) -> HttpResponse:
        """Pause or resume the posted queue."""
        require_permissions(request, "pause_queue")
        response = HttpResponseRedirect(self.next_url(request))
        try:
            name = validators.queue_name(request.POST.get("queue", ""), "The queue's name")
        except ValueError as error:
            messages.error(request, str(error))
            return response
        if queues.set_paused(name, paused):
            self.log(request, {name: name}, "Paused." if paused else "Resumed.")
            text = (
                _("Paused “%s”. Its running tasks will finish.") if paused else _("Resumed “%s”.")
            )
            messages.success(request, text % name)
        else:
            text = _("“%s” was paused already.") if paused else _("“%s” was not paused.")
            messages.warning(request, text % name)
        return response
