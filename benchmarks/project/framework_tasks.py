"""Tasks of Django's own framework. Only the contenders' environment is sure to have it."""

from django.tasks import task

from benchmarks.project import bodies


# A worker finds these by their dotted path, so they cannot wrap functions of another module.
@task
def noop(number):
    bodies.noop(number)


@task
def insert(number):
    bodies.insert(number)


@task(takes_context=True)
def with_context(context, number):
    assert context.attempt == 1
    bodies.noop(number)
