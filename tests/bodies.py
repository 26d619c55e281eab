"""Tasks whose body a test writes in place."""

from inspect import iscoroutinefunction

from django_bgtasks import background_task

BODIES = []


@background_task(retries=0)
def plain(number):
    return BODIES[number]()


@background_task(retries=0)
async def coroutine(number):
    return await BODIES[number]()


@background_task(retries=0, atomic=True)
def atomic(number):
    return BODIES[number]()


@background_task(rate="1/h")
def hourly(number):
    return BODIES[number]()


def enqueue(body, task=None, **options):
    BODIES.append(body)
    task = task or (coroutine if iscoroutinefunction(body) else plain)
    return task.using(**options).enqueue(len(BODIES) - 1)


def raising(error):
    def body():
        raise error

    return body


def in_coroutine(body):
    async def run():
        return body()

    return run


def fresh(task):
    task.refresh_from_db()
    return task
