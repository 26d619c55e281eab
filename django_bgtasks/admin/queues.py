"""The list of queues, and their switches."""

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.decorators import method_decorator
from django.utils.translation import gettext as _
from django.views.decorators.http import require_POST

from django_bgtasks import options
from django_bgtasks.admin.base import PageAdmin, View
from django_bgtasks.admin.dashboard import by_urgency
from django_bgtasks.store import queues
from django_bgtasks.store.reports import overview

_PAGE_SIZE = 50


class QueueAdmin(PageAdmin):
    def routes(self) -> list[tuple[str, View, str]]:
        return [
            ("", self.list_view, "changelist"),
            ("pause/", self.pause_view, "pause"),
            ("resume/", self.resume_view, "resume"),
            # Where the admin's log links to.
            ("<path:name>/change/", self.queue_view, "change"),
        ]

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def list_view(self, request: HttpRequest) -> HttpResponse:
        paginator = Paginator(by_urgency(overview.queues()), _PAGE_SIZE)
        pages = paginator.get_page(request.GET.get("page"))
        return self.render(request, "queues", title=_("Queues"), queues=list(pages), pages=pages)

    def queue_view(self, request: HttpRequest, name: str) -> HttpResponse:
        return HttpResponseRedirect(self.access(request).url("queue_changelist"))

    @method_decorator(require_POST)
    def pause_view(self, request: HttpRequest) -> HttpResponse:
        done = _("Paused “%s”. Its running tasks will finish.")
        return self._switch(request, True, "Paused.", done, _("“%s” was paused already."))

    @method_decorator(require_POST)
    def resume_view(self, request: HttpRequest) -> HttpResponse:
        done = _("Resumed “%s”.")
        return self._switch(request, False, "Resumed.", done, _("“%s” was not paused."))

    def _switch(
        self, request: HttpRequest, paused: bool, logged: str, done: str, needless: str
    ) -> HttpResponse:
        access = self.access(request)
        access.require("pause_queue")
        try:
            name = options.queue_name(request.POST.get("queue", ""), "The queue's name")
        except ValueError as error:
            messages.error(request, str(error))
        else:
            if queues.set_paused(name, paused):
                self.log(request, [(name, name)], logged)
                messages.success(request, done % name)
            else:
                messages.warning(request, needless % name)
        return self.go_back(request, access.url("queue_changelist"))
