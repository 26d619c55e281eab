import django.db.models.deletion
from django.db import migrations, models

import django_bgtasks.db.fields
import django_bgtasks.models.indexes
from django_bgtasks.migrations import TuneTables


class Migration(migrations.Migration):
    dependencies = [
        ("django_bgtasks", "0003_admission_request"),
    ]

    operations = [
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
        TuneTables("Message", "Wait"),
    ]
