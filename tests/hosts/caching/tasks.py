from django_bgtasks import background_task


@background_task(retries=0)
def divide(dividend, divisor):
    return dividend / divisor
