from django_bgtasks import background_task


@background_task(retries=1, backoff=600)
def charge():
    raise ConnectionError


@background_task(rate="2/h")
def ping():
    pass


@background_task(concurrency=1)
async def remind(when=None):
    return when
