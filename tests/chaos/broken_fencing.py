"""Imported by the workers of `--break-fencing`: a lost claim is as good as a live one."""

from django_bgtasks.store import claim, complete, transitions

fenced_record, true_check = complete.record, claim.cancelled_and_lost


def record(attempts, **options):
    for attempt in true_check(attempts)[1] if attempts else ():
        transitions.update([attempt.id], status="running", claim=attempt.claim.token)
    return fenced_record(attempts, **options)


complete.record = record
claim.cancelled_and_lost = lambda attempts: (true_check(attempts)[0], [])
