class QueueApart:
    """A router that keeps the queue on "other", and would read it from a replica that is down."""

    def db_for_write(self, model, **hints):
        return "other" if model._meta.app_label == "django_bgtasks" else None

    def db_for_read(self, model, **hints):
        return "replica" if model._meta.app_label == "django_bgtasks" else None
