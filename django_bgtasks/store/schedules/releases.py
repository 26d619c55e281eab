"""Forwards to `declarations` until its importers are switched."""

from django_bgtasks.store.schedules import declarations

Code = declarations.LocalRelease
enlist = declarations.register_release
running = declarations.running_releases
declare = declarations.store_declared
update_outdated = declarations.update_outdated
