import django.db.models.deletion
from django.db import migrations, models

import django_bgtasks.db.fields


class Migration(migrations.Migration):
    """Adds the table that says who acted on each task of a group."""

    dependencies = [
        ("django_bgtasks", "0005_fairness"),
    ]

    operations = [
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
    ]
