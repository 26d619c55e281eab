from django.db import migrations


class Migration(migrations.Migration):
    """Renames a model. Its table, columns and indexes keep their names, so this runs no SQL."""

    dependencies = [("django_bgtasks", "0002_worker_is_stalled")]

    operations = [migrations.RenameModel(old_name="LimitNudge", new_name="AdmissionRequest")]
