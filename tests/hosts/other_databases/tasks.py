from asgiref.sync import sync_to_async
from django.db import connections

from django_bgtasks import background_task


def fetch(alias, sql):
    with connections[alias].cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


@background_task(retries=0)
def query(alias, sql):
    return fetch(alias, sql)


@background_task(retries=0)
async def async_query(alias, sql):
    return await sync_to_async(fetch)(alias, sql)
