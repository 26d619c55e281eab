from django.db import models


class Chore(models.Model):
    task = models.ForeignKey("django_bgtasks.Task", models.DO_NOTHING, db_constraint=False)

    class Meta:
        # The table of an app `tasks` with a model `Task`, and part of the queue's `bgtasks_task`.
        db_table = "tasks_task"

    def __str__(self):
        return f"Chore {self.pk}"
