from django.db import connection

from django_bgtasks import background_task


@background_task
def query():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
