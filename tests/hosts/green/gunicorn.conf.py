wsgi_app = "django.core.wsgi:get_wsgi_application()"
worker_class = "gevent"


def post_worker_init(worker):
    from django_bgtasks import Worker

    worker.bgtasks = Worker().start()
