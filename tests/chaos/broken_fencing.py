"""Imported by the workers of `--break-fencing`: a lost claim is as good as a live one."""

from django_bgtasks.store import claim, complete, transitions

fenced_record, true_standing = complete.record, claim.standing


def record(jobs, **options):
    for job in true_standing(jobs)[1] if jobs else ():
        transitions.update([job.id], status="running", claim=job.claim.token)
    return fenced_record(jobs, **options)


complete.record = record
claim.standing = lambda jobs: (true_standing(jobs)[0], [])
