"""Exports Prometheus metrics. They come from the database, so all processes give the same."""

from collections.abc import Iterator

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from django_bgtasks.conf import settings

try:
    from prometheus_client import CollectorRegistry, Metric
    from prometheus_client.exposition import choose_encoder
except ModuleNotFoundError as error:
    raise ImproperlyConfigured(
        "Metrics need the `prometheus` extra. Run: pip install 'django-bgtasks[prometheus]'"
    ) from error


class Collector:
    """Collects the queue's metrics. Add it to a registry with `register(Collector())`."""

    def describe(self) -> list[Metric]:
        """Return nothing, so that registering the collector does not query the database."""
        return []

    def collect(self) -> Iterator[Metric]:
        # This module must be importable before the models are loaded.
        from django_bgtasks.presentation import metrics

        return metrics.collect()


@require_safe
@never_cache
def metrics_view(request: HttpRequest) -> HttpResponse:
    """Serve the metrics to a request with `METRICS_TOKEN`, or to staff who may view tasks."""
    if not (_has_token(request) or _may_view_tasks(request)):
        return HttpResponse(
            "Send the header 'Authorization: Bearer <token>', with BGTASKS['METRICS_TOKEN'].\n",
            status=401,
            content_type="text/plain",
            headers={"WWW-Authenticate": "Bearer"},
        )
    registry = CollectorRegistry()
    registry.register(Collector())
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(registry), content_type=content_type)


# For LoginRequiredMiddleware, as a scraper has no session.
metrics_view.login_required = False  # type: ignore[attr-defined]


def _has_token(request: HttpRequest) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if not settings.METRICS_TOKEN or scheme.lower() != "bearer":
        return False
    return constant_time_compare(token.strip(), settings.METRICS_TOKEN)


def _may_view_tasks(request: HttpRequest) -> bool:
    user = getattr(request, "user", None)
    return bool(
        user and getattr(user, "is_staff", False) and user.has_perm("django_bgtasks.view_task")
    )
