"""Each view enqueues a task and responds at once. Read them beside the modules in tasks/."""

import csv
from datetime import timedelta
from functools import wraps
from uuid import uuid4

from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import FileResponse
from django.shortcuts import get_object_or_404, redirect, render

from django_bgtasks import Priority
from django_bgtasks.models import Task
from example_project.library.forms import CampaignForm, EmailForm
from example_project.library.models import Genre, Visit
from example_project.library.tasks.cleanup import delete_old_data
from example_project.library.tasks.export import export_library
from example_project.library.tasks.mail import schedule_campaign, send_email
from example_project.library.tasks.prices import start_pricing
from example_project.library.tasks.reports import build_report
from example_project.library.tasks.reservations import reserve_book
from example_project.library.tasks.stock import start_stocktake
from example_project.library.tasks.summary import start_summary


def action(view):
    """Make a view the target of a form."""

    @login_required
    @wraps(view)
    def post_only(request, **kwargs):
        if request.method == "POST":
            return view(request, **kwargs)
        # A login after an expired session leads here, without the form's data.
        messages.warning(request, "Nothing was started. Please press the button again.")
        return redirect("library:home")

    return post_only


def show_home(request, **forms):
    context = {
        "email_form": EmailForm(),
        "campaign_form": CampaignForm(),
        "book_count": request.user.books.count(),
        "tasks": Task.objects.for_ref(request.user).order_by("-pk")[:8],
        "reports": request.user.reports.order_by("-pk"),
        "mail_dir": settings.MAIL_DIR,
        "inbox_dir": settings.INBOX_DIR,
    }
    return render(request, "library/home.html", context | forms)


@login_required
def home(request):
    Visit.objects.create(path=request.path)
    return show_home(request)


@login_required
def task(request, pk):
    # `ref` ties a task to its owner, so nobody sees another's by guessing an id.
    task = get_object_or_404(Task.objects.for_ref(request.user), pk=pk)
    can_collect = task.name == reserve_book.name and not task.has_ended
    return render(request, "library/task.html", {"task": task, "can_collect": can_collect})


@action
def email(request):
    form = EmailForm(request.POST)
    if not form.is_valid():
        return show_home(request, email_form=form)
    urgent_email = send_email.using(priority=Priority.HIGH, ref=request.user, title="Welcome email")
    task = urgent_email.enqueue(form.cleaned_data["to"], "Welcome", "Your library card is ready.")
    return redirect("library:task", task.pk)


@action
def cleanup(request):
    task = delete_old_data.using(ref=request.user, title="Clean-up").enqueue(days=30)
    return redirect("library:task", task.pk)


@action
@transaction.atomic  # The report and its task are saved together, or neither is.
def request_report(request):
    report = request.user.reports.create()
    build_report.using(ref=report, title="Report of all books").enqueue(report)
    return redirect("library:report", report.pk)


@login_required
def report(request, pk):
    report = get_object_or_404(request.user.reports, pk=pk)
    task = Task.objects.for_ref(report).first()
    report.refresh_from_db()  # The task may have ended, and saved its file, just now.
    is_missing = report.file and not report.file.storage.exists(report.file.name)
    context = {"report": report, "task": task, "is_missing": is_missing}
    return render(request, "library/report.html", context)


@login_required
def download_report(request, pk):
    report = get_object_or_404(request.user.reports.exclude(file=""), pk=pk)
    try:
        return FileResponse(report.file.open(), as_attachment=True, filename="books.csv")
    except FileNotFoundError:
        context = {"report": report, "is_missing": True}
        return render(request, "library/report.html", context, status=404)


@action
def export(request):
    task = export_library.using(ref=request.user, title="Library export").enqueue(request.user)
    return redirect("library:task", task.pk)


@action
def summary(request):
    return redirect("library:task", start_summary(request.user).pk)


@action
def prices(request):
    return redirect("library:task", start_pricing(request.user).pk)


@action
def stocktake(request):
    return redirect("library:task", start_stocktake(request.user).pk)


@action
def reserve(request):
    if (book := request.user.books.order_by("?").first()) is None:
        messages.warning(request, "You have no book to reserve.")
        return redirect("library:home")
    task = reserve_book.using(ref=request.user, title="Reservation").enqueue(book)
    return redirect("library:task", task.pk)


@action
def collect(request, pk):
    task = get_object_or_404(Task.objects.for_ref(request.user), pk=pk, name=reserve_book.name)
    task.send("collected", request.user.username)  # Kept, if the task has yet to wait for it.
    return redirect("library:task", task.pk)


@action
def campaign(request):
    form = CampaignForm(request.POST)
    if not form.is_valid():
        return show_home(request, campaign_form=form)
    every = timedelta(seconds=form.cleaned_data["seconds"])
    schedule = schedule_campaign("This week's books", runs=form.cleaned_data["runs"], every=every)
    messages.success(request, f"Scheduled {schedule.name}. The dashboard shows its runs.")
    return redirect("library:home")


@action
def drop_file(request):
    batch = uuid4().hex[:6]
    with (settings.INBOX_DIR / f"{batch}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["owner", "title", "genre", "pages"])
        for genre in Genre:
            writer.writerow([request.user.username, f"New {genre.label} {batch}", genre, 200])
    messages.success(request, f"Dropped {batch}.csv. Reload in a moment to see its books counted.")
    return redirect("library:home")
