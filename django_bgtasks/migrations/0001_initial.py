import django.db.models.deletion
from django.db import migrations, models

import django_bgtasks.db.fields
import django_bgtasks.models.indexes
from django_bgtasks.migrations import TuneTables


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Limit",
            fields=[
                ("name", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("concurrency", models.IntegerField(null=True)),
                ("rate_starts", models.IntegerField(null=True)),
                ("rate_seconds", models.FloatField(null=True)),
            ],
            options={
                "db_table": "bgtasks_limit",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Task",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("created_at", django_bgtasks.db.fields.InstantField(verbose_name="created")),
                ("run_after", django_bgtasks.db.fields.InstantField(verbose_name="due")),
                ("keep", models.FloatField(verbose_name="seconds to keep")),
                ("attempts", models.IntegerField(db_default=0, verbose_name="attempts")),
                ("failures", models.IntegerField(db_default=0, verbose_name="failures")),
                ("crashes", models.SmallIntegerField(db_default=0, verbose_name="crashes")),
                ("priority", models.SmallIntegerField(db_default=0, verbose_name="priority")),
                ("claim_order", models.SmallIntegerField(db_default=0)),
                ("never_prefetch", models.BooleanField(db_default=False)),
                ("has_dependants", models.BooleanField(db_default=False)),
                (
                    "cancel_requested",
                    models.BooleanField(db_default=False, verbose_name="cancel requested"),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("waiting", "Waiting"),
                            ("scheduled", "Scheduled"),
                            ("ready", "Ready"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=9,
                        verbose_name="status",
                    ),
                ),
                ("name", models.CharField(max_length=200, verbose_name="name")),
                ("queue_name", models.CharField(max_length=100, verbose_name="queue")),
                ("payload", models.TextField()),
                (
                    "started_at",
                    django_bgtasks.db.fields.InstantField(null=True, verbose_name="started"),
                ),
                ("worker_id", models.BigIntegerField(null=True, verbose_name="worker")),
                ("claim", models.BigIntegerField(null=True)),
                (
                    "finished_at",
                    django_bgtasks.db.fields.InstantField(null=True, verbose_name="finished"),
                ),
                (
                    "prune_at",
                    django_bgtasks.db.fields.InstantField(null=True, verbose_name="kept until"),
                ),
                ("encoded_result", models.TextField(null=True)),
                ("terms", models.TextField(null=True)),
                (
                    "expires_at",
                    django_bgtasks.db.fields.InstantField(null=True, verbose_name="expires"),
                ),
                ("unknown_since", django_bgtasks.db.fields.InstantField(null=True)),
                (
                    "waiting_for",
                    models.CharField(
                        choices=[("tasks", "Other tasks"), ("limit", "A limit")],
                        max_length=5,
                        null=True,
                        verbose_name="waiting for",
                    ),
                ),
                ("unique_key", models.CharField(max_length=64, null=True)),
                (
                    "limit_key",
                    models.CharField(max_length=255, null=True, verbose_name="limit key"),
                ),
                (
                    "error_type",
                    models.CharField(max_length=200, null=True, verbose_name="last error"),
                ),
                ("title", models.CharField(max_length=200, null=True, verbose_name="title")),
                ("description", models.TextField(null=True, verbose_name="description")),
                ("ref", models.CharField(max_length=200, null=True, verbose_name="reference")),
            ],
            options={
                "verbose_name": "task",
                "verbose_name_plural": "tasks",
                "db_table": "bgtasks_task",
                "permissions": [
                    ("retry_task", "Can retry task"),
                    ("cancel_task", "Can cancel task"),
                ],
                "abstract": False,
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Queue",
            fields=[
                (
                    "name",
                    models.CharField(
                        max_length=100, primary_key=True, serialize=False, verbose_name="name"
                    ),
                ),
                ("paused", models.BooleanField(default=False, verbose_name="paused")),
            ],
            options={
                "verbose_name": "queue",
                "verbose_name_plural": "queues",
                "db_table": "bgtasks_queue",
                "permissions": [("pause_queue", "Can pause and resume queue")],
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Release",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("fingerprint", models.CharField(max_length=32, unique=True)),
                ("task_names", models.JSONField()),
                ("schedule_names", models.JSONField()),
                ("seen_at", django_bgtasks.db.fields.InstantField()),
            ],
            options={
                "db_table": "bgtasks_release",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True, verbose_name="name")),
                ("task_name", models.CharField(max_length=200, verbose_name="task")),
                ("payload", models.TextField(default="[[],{}]", editable=False)),
                ("options", models.JSONField(blank=True, default=dict, verbose_name="options")),
                (
                    "cron",
                    models.CharField(blank=True, max_length=200, null=True, verbose_name="cron"),
                ),
                ("every", models.DurationField(blank=True, null=True, verbose_name="every")),
                (
                    "at",
                    django_bgtasks.db.fields.InstantField(
                        blank=True, null=True, verbose_name="once at"
                    ),
                ),
                (
                    "timezone",
                    models.CharField(blank=True, max_length=100, verbose_name="time zone"),
                ),
                (
                    "start_at",
                    django_bgtasks.db.fields.InstantField(
                        blank=True, null=True, verbose_name="start"
                    ),
                ),
                (
                    "end_at",
                    django_bgtasks.db.fields.InstantField(
                        blank=True, null=True, verbose_name="end"
                    ),
                ),
                ("max_runs", models.IntegerField(blank=True, null=True, verbose_name="most runs")),
                ("overlap", models.BooleanField(default=False, verbose_name="runs may overlap")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("on", "On"),
                            ("off", "Off"),
                            ("finished", "Finished"),
                            ("expired", "Expired"),
                        ],
                        default="on",
                        max_length=8,
                        verbose_name="status",
                    ),
                ),
                (
                    "next_run_at",
                    django_bgtasks.db.fields.InstantField(
                        blank=True, editable=False, null=True, verbose_name="next run"
                    ),
                ),
                (
                    "owed_at",
                    django_bgtasks.db.fields.InstantField(blank=True, editable=False, null=True),
                ),
                (
                    "run_count",
                    models.BigIntegerField(default=0, editable=False, verbose_name="runs"),
                ),
                (
                    "last_run_at",
                    django_bgtasks.db.fields.InstantField(
                        blank=True, editable=False, null=True, verbose_name="last run"
                    ),
                ),
                ("last_task_id", models.BigIntegerField(blank=True, editable=False, null=True)),
                (
                    "skip_count",
                    models.BigIntegerField(default=0, editable=False, verbose_name="skipped"),
                ),
                (
                    "last_skipped_at",
                    django_bgtasks.db.fields.InstantField(
                        blank=True, editable=False, null=True, verbose_name="last skipped"
                    ),
                ),
                (
                    "problem",
                    models.TextField(blank=True, editable=False, null=True, verbose_name="problem"),
                ),
                (
                    "declaration",
                    models.CharField(blank=True, editable=False, max_length=32, null=True),
                ),
                (
                    "is_dormant",
                    models.BooleanField(default=False, editable=False, verbose_name="dormant"),
                ),
                ("call", models.TextField(blank=True, editable=False)),
                ("prepared_for", models.CharField(blank=True, editable=False, max_length=32)),
            ],
            options={
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
                "db_table": "bgtasks_schedule",
                "abstract": False,
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("start", django_bgtasks.db.fields.InstantField()),
                ("period", models.IntegerField(default=0)),
                ("name", models.CharField(max_length=200)),
                ("queue_name", models.CharField(max_length=100)),
                ("succeeded", models.BigIntegerField(default=0)),
                ("failed", models.BigIntegerField(default=0)),
                ("retried", models.BigIntegerField(default=0)),
                ("run_seconds", models.FloatField(default=0)),
                ("longest_run", models.FloatField(default=0)),
                ("wait_seconds", models.FloatField(default=0)),
            ],
            options={
                "db_table": "bgtasks_tally",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="TaskError",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("attempt", models.IntegerField(verbose_name="attempt")),
                ("type", models.CharField(max_length=200, verbose_name="type")),
                ("message", models.TextField(verbose_name="message")),
                ("traceback", models.TextField(verbose_name="traceback")),
                (
                    "started_at",
                    django_bgtasks.db.fields.InstantField(null=True, verbose_name="started"),
                ),
                ("created_at", django_bgtasks.db.fields.InstantField(verbose_name="happened")),
            ],
            options={
                "db_table": "bgtasks_error",
                "ordering": ["id"],
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="WorkerProcess",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("hostname", models.CharField(max_length=255, verbose_name="host")),
                ("pid", models.IntegerField(verbose_name="process id")),
                ("queues", models.JSONField(null=True, verbose_name="queues")),
                ("threads", models.IntegerField(verbose_name="threads")),
                ("async_tasks", models.IntegerField(verbose_name="async tasks")),
                ("release_id", models.BigIntegerField(null=True)),
                ("is_stopping", models.BooleanField(default=False, verbose_name="stopping")),
                ("started_at", django_bgtasks.db.fields.InstantField(verbose_name="started")),
                (
                    "heartbeat_at",
                    django_bgtasks.db.fields.InstantField(verbose_name="last heartbeat"),
                ),
            ],
            options={
                "verbose_name": "worker",
                "verbose_name_plural": "workers",
                "db_table": "bgtasks_worker",
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="LimitNudge",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("key", models.CharField(max_length=255)),
                ("due_at", django_bgtasks.db.fields.InstantField()),
                ("concurrency", models.IntegerField(null=True)),
                ("rate_starts", models.IntegerField(null=True)),
                ("rate_seconds", models.FloatField(null=True)),
                ("is_reminder", models.BooleanField(default=False)),
            ],
            options={
                "db_table": "bgtasks_limit_nudge",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["due_at"], name="bgtasks_nudge_due"),
                    models.Index(fields=["is_reminder", "key"], name="bgtasks_nudge_key"),
                ],
            },
        ),
        migrations.CreateModel(
            name="LimitStart",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("key", models.CharField(max_length=255)),
                ("at", django_bgtasks.db.fields.InstantField()),
                ("task_id", models.BigIntegerField()),
                ("claim", models.BigIntegerField()),
            ],
            options={
                "db_table": "bgtasks_limit_start",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["key", "at"], name="bgtasks_start_key")],
            },
        ),
        migrations.CreateModel(
            name="Progress",
            fields=[
                (
                    "task",
                    models.OneToOneField(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="progress_row",
                        serialize=False,
                        to="django_bgtasks.task",
                    ),
                ),
                ("done", models.FloatField(verbose_name="done")),
                ("total", models.FloatField(null=True, verbose_name="total")),
                ("message", models.TextField(verbose_name="message")),
                ("updated_at", django_bgtasks.db.fields.InstantField(verbose_name="updated")),
            ],
            options={
                "db_table": "bgtasks_progress",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Dependency",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("unchecked", "Unchecked"),
                            ("pending", "Pending"),
                            ("met", "Met"),
                        ],
                        default="unchecked",
                        max_length=9,
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="dependants",
                        to="django_bgtasks.task",
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="dependencies",
                        to="django_bgtasks.task",
                    ),
                ),
            ],
            options={
                "db_table": "bgtasks_dependency",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=255, verbose_name="name")),
                ("scope", models.TextField(default="")),
                ("value", models.TextField(verbose_name="value")),
                ("updated_at", django_bgtasks.db.fields.InstantField(verbose_name="updated")),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="checkpoints",
                        to="django_bgtasks.task",
                    ),
                ),
            ],
            options={
                "db_table": "bgtasks_checkpoint",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AddField(
            model_name="task",
            name="schedule",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="tasks",
                to="django_bgtasks.schedule",
                verbose_name="schedule",
            ),
        ),
        migrations.AddIndex(
            model_name="schedule",
            index=models.Index(fields=["next_run_at"], name="bgtasks_schedule_due"),
        ),
        migrations.AddIndex(
            model_name="schedule",
            index=models.Index(fields=["task_name", "prepared_for"], name="bgtasks_schedule_task"),
        ),
        migrations.AddIndex(
            model_name="tally",
            index=models.Index(fields=["period", "start"], name="bgtasks_tally_period"),
        ),
        migrations.AddField(
            model_name="taskerror",
            name="task",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="errors",
                to="django_bgtasks.task",
            ),
        ),
        migrations.AddIndex(
            model_name="dependency",
            index=models.Index(fields=["task", "state"], name="bgtasks_dependency_task"),
        ),
        migrations.AddIndex(
            model_name="dependency",
            index=models.Index(fields=["parent", "state"], name="bgtasks_dependency_parent"),
        ),
        migrations.AddIndex(
            model_name="dependency",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["id"],
                name="bgtasks_dependency_unchecked",
                prefix=("state",),
                where=models.Q(("state", "unchecked")),
            ),
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.UniqueConstraint(
                fields=("task", "name"), name="bgtasks_checkpoint_once"
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["queue_name", "claim_order", "id"],
                name="bgtasks_ready",
                prefix=("status",),
                where=models.Q(("status", "ready"), _connector="OR"),
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["worker_id"],
                name="bgtasks_running",
                prefix=("status",),
                where=models.Q(("status", "running"), _connector="OR"),
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["name", "prune_at"],
                name="bgtasks_ended",
                where=models.Q(("prune_at__isnull", False)),
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["run_after"],
                name="bgtasks_scheduled",
                prefix=("status",),
                where=models.Q(("status", "scheduled"), _connector="OR"),
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["status", "id"],
                name="bgtasks_aside",
                where=models.Q(
                    ("status", "waiting"),
                    ("status", "scheduled"),
                    ("status", "failed"),
                    ("status", "cancelled"),
                    _connector="OR",
                ),
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["expires_at"],
                name="bgtasks_expiring",
                prefix=("finished_at", "claim"),
                where=models.Q(
                    ("claim", None), ("expires_at__isnull", False), ("finished_at", None)
                ),
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["limit_key", "status", "waiting_for", "claim_order", "id"],
                name="bgtasks_limited",
                where=models.Q(("finished_at", None), ("limit_key__isnull", False)),
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["unique_key"],
                name="bgtasks_unique",
                unique=True,
                where=models.Q(("unique_key__isnull", False)),
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["ref", "id"], name="bgtasks_ref", where=models.Q(("ref__isnull", False))
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=django_bgtasks.models.indexes.PartialIndex(
                fields=["schedule", "id"],
                name="bgtasks_of_schedule",
                where=models.Q(("schedule__isnull", False)),
            ),
        ),
        migrations.AddIndex(
            model_name="taskerror",
            index=models.Index(fields=["task", "id"], name="bgtasks_error_of_task"),
        ),
        TuneTables(),
    ]
