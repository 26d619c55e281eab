"""A project that caches the ORM's queries, with django-cachalot or django-cacheops."""
