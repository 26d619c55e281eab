import os
import secrets
import signal
import socket
import subprocess
import sys
import time

from django.conf import settings
from django.core.management import call_command
from django.core.management.base import BaseCommand, CommandError
from django.db import OperationalError, connection
from django.urls import reverse

from example_project.catalogue import Catalogue
from example_project.library import samples

HOST = "127.0.0.1"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Command(BaseCommand):
    help = "Set the example site up, and run it with a worker until Ctrl-C."

    def add_arguments(self, parser):
        parser.add_argument("--port", type=int, help="By default, the first free one from 8000.")

    def handle(self, *, port, **options):
        port = self.choose_port(port)
        password = self.set_up()
        self.children = []
        self.stopping = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self.stop)

        with Catalogue().in_background() as catalogue:
            os.environ["CATALOGUE_URL"] = catalogue.url
            self.start("runserver", f"{HOST}:{port}", "--noreload", stdout=subprocess.DEVNULL)
            while self.all_running() and not is_listening(port):
                time.sleep(0.05)
            if self.all_running():
                self.greet(f"http://{HOST}:{port}", password)
                # A line for each sample task would push the password off the screen.
                self.start("run_bgtasks", "--verbosity=0")
            while self.all_running():
                time.sleep(0.2)
            asked_to_stop = self.stopping
            self.stop_the_rest()
        if not asked_to_stop:
            raise CommandError("The web server or the worker ended. Its reason is above.")

    def choose_port(self, port):
        if port is None:
            return next(port for port in range(8000, 65_536) if not is_listening(port))
        if not 0 < port < 65_536 or is_listening(port):
            raise CommandError(f"Port {port} is not available. Choose another with --port.")
        return port

    def set_up(self):
        """Migrate, add the samples, and return a new password for the demo account."""
        try:
            connection.ensure_connection()
        except OperationalError as error:
            raise CommandError(f"Cannot reach the database. Check DATABASE_URL.\n{error}") from None
        call_command("migrate", verbosity=0)
        password = secrets.token_urlsafe(9)
        user = samples.create_data()
        user.is_staff = user.is_superuser = True
        user.set_password(password)
        user.save()
        samples.enqueue_work(user)
        connection.close()
        return password

    def greet(self, site, password):
        self.stdout.write(
            f"\n  Site       {site}/"
            f"\n  Dashboard  {site}{reverse('admin:app_list', args=['django_bgtasks'])}"
            f"\n  REST API   {site}{reverse('bgtasks_api:docs')}"
            f"\n  Username   {samples.LOGIN}"
            f"\n  Password   {password}"
            "\n\n  Some sample tasks fail on purpose."
            "\n  Ctrl-C ends everything.\n\n"
        )
        self.stdout.flush()

    def start(self, *arguments, **options):
        # In a session of its own it gets each Ctrl-C once, from `stop`. A second would tell the
        # worker not to wait for its tasks.
        command = [sys.executable, settings.BASE_DIR.parent / "manage.py", *arguments]
        self.children.append(subprocess.Popen(command, start_new_session=True, **options))

    def all_running(self):
        return not self.stopping and all(child.poll() is None for child in self.children)

    def stop(self, *signal_details):
        self.stopping = True

    def stop_the_rest(self):
        def terminate(*signal_details):
            for child in self.children:
                child.terminate()

        signal.signal(signal.SIGINT, terminate)
        terminate()
        if self.stopping:
            self.stdout.write("Stopping. Unfinished tasks resume at the next start.")
        for child in self.children:
            child.wait()
