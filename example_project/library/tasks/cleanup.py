"""Shows a task with a schedule declared in code, which a view can enqueue too."""

from datetime import timedelta

from django.utils import timezone

from django_bgtasks import Fail, Priority, background_task
from example_project.library.models import Report, Visit


@background_task(cron="0 3 * * *", priority=Priority.LOW, api=True)
def delete_old_data(days: int = 30) -> str:
    if not 1 <= days <= 36_500:
        raise Fail(f"days must be from 1 to 36,500, not {days}. Nothing was deleted.")
    cutoff = timezone.now() - timedelta(days=days)
    visits, _ = Visit.objects.filter(at__lt=cutoff).delete()
    reports = Report.objects.filter(requested_at__lt=cutoff)
    for report in reports:
        report.file.delete(save=False)
        report.delete()
    return f"Deleted {visits} visits and {len(reports)} reports older than {days} days."
