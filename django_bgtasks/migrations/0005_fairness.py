from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_bgtasks", "0004_waits"),
    ]

    operations = [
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
    ]
