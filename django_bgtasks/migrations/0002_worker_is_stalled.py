from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_bgtasks", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="workerprocess",
            name="is_stalled",
            field=models.BooleanField(db_default=False, verbose_name="stalled"),
        ),
    ]
