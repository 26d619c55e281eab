import time

from django_bgtasks import background_task


@background_task(atomic=True)
def hold_the_lock():
    time.sleep(0.25)
