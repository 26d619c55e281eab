from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("library", "0001_initial")]

    operations = [
        migrations.AddField("book", "copies", models.PositiveIntegerField(blank=True, null=True)),
    ]
