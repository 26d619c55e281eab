import django.db.models.deletion
from django.db import migrations, models

import django_bgtasks.db.fields
import django_bgtasks.models.indexes
from django_bgtasks.migrations import LockTables, TuneTables


class Migration(migrations.Migration):
    """Adds tables and optional columns. It rewrites no task, and 0.1 goes on working after it."""

    dependencies = [("django_bgtasks", "0001_initial")]

    operations = [
        # The table keeps its name.
        migrations.RenameModel(old_name="LimitNudge", new_name="AdmissionRequest"),
        migrations.CreateModel(
            name="LastTurn",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("key_hash", models.BigIntegerField()),
            ],
            options={
                "db_table": "bgtasks_last_turn",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AlterModelOptions(
            name="task",
            options={
                "base_manager_name": "objects",
                "permissions": [
                    ("retry_task", "Can retry task"),
                    ("cancel_task", "Can cancel task"),
                    ("wake_task", "Can end a task's sleep or send it a value"),
                ],
                "verbose_name": "task",
                "verbose_name_plural": "tasks",
            },
        ),
        migrations.AlterField(
            model_name="task",
            name="waiting_for",
            field=models.CharField(
                choices=[
                    ("tasks", "Other tasks"),
                    ("limit", "A limit"),
                    ("sleep", "The end of a sleep"),
                    ("value", "A value"),
                ],
                max_length=5,
                null=True,
                verbose_name="waiting for",
            ),
        ),
        migrations.CreateModel(
            name="CeleryRecord",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("subject", models.CharField(max_length=32)),
                ("name", models.CharField(max_length=32)),
                ("value", models.BinaryField(default=b"")),
                ("number", models.BigIntegerField(default=0)),
                ("stored_at", django_bgtasks.db.fields.InstantField()),
                ("expires_at", django_bgtasks.db.fields.InstantField(null=True)),
            ],
            options={
                "db_table": "bgtasks_celery",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["expires_at"], name="bgtasks_celery_expiring")],
                "constraints": [
                    models.UniqueConstraint(fields=("subject", "name"), name="bgtasks_celery_once")
                ],
            },
        ),
        migrations.CreateModel(
            name="Turn",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("line", models.BigIntegerField()),
                ("key_hash", models.BigIntegerField()),
            ],
            options={
                "db_table": "bgtasks_turn",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["line", "key_hash", "id"], name="bgtasks_turn_order")
                ],
            },
        ),
        migrations.CreateModel(
            name="ActionRecord",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("retry", "Retried"),
                            ("cancel", "Cancelled"),
                            ("run_now", "Made due"),
                            ("wake", "Woken"),
                        ],
                        max_length=20,
                    ),
                ),
                ("actor", models.CharField(max_length=200)),
                ("created_at", django_bgtasks.db.fields.InstantField()),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="django_bgtasks.task",
                    ),
                ),
            ],
            options={
                "db_table": "bgtasks_action",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["task", "id"], name="bgtasks_action_of_task")],
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, verbose_name="name")),
                ("value", models.TextField(verbose_name="value")),
                ("due_at", django_bgtasks.db.fields.InstantField(null=True)),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="messages",
                        to="django_bgtasks.task",
                    ),
                ),
            ],
            options={
                "db_table": "bgtasks_message",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["task", "name", "id"], name="bgtasks_message_of_task"),
                    django_bgtasks.models.indexes.PartialIndex(
                        fields=["due_at"],
                        name="bgtasks_message_due",
                        where=models.Q(("due_at__isnull", False)),
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Wait",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("step", models.CharField(max_length=255)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("tasks", "Other tasks"),
                            ("limit", "A limit"),
                            ("sleep", "The end of a sleep"),
                            ("value", "A value"),
                        ],
                        max_length=5,
                    ),
                ),
                ("name", models.CharField(max_length=200, verbose_name="name")),
                ("due_at", django_bgtasks.db.fields.InstantField(null=True, verbose_name="until")),
                ("is_over", models.BooleanField(db_default=False)),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="waits",
                        to="django_bgtasks.task",
                    ),
                ),
            ],
            options={
                "db_table": "bgtasks_wait",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["task"], name="bgtasks_wait_of_task"),
                    django_bgtasks.models.indexes.PartialIndex(
                        fields=["due_at"],
                        name="bgtasks_wait_due",
                        where=models.Q(("due_at__isnull", False)),
                    ),
                ],
            },
        ),
        TuneTables("ActionRecord", "CeleryRecord", "LastTurn", "Message", "Turn", "Wait"),
        # Last, as the locks are held until the migration ends.
        LockTables("Task", "Limit", "AdmissionRequest", "WorkerProcess"),
        migrations.AddField(
            model_name="admissionrequest",
            name="more_rates",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="limit",
            name="more_rates",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="task",
            name="fair_key",
            field=models.CharField(max_length=255, null=True, verbose_name="fair key"),
        ),
        migrations.AddField(
            model_name="workerprocess",
            name="is_stalled",
            field=models.BooleanField(db_default=False, verbose_name="stalled"),
        ),
    ]
