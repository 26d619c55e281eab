from django.db import migrations, models

import django_bgtasks.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_bgtasks", "0006_action_record"),
    ]

    operations = [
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
    ]
