"""Run the example project as its README says, in a directory and a database of its own."""

import itertools
import sys
import uuid
from contextlib import ExitStack
from http.cookiejar import CookieJar
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from tests.processes import Process
from tests.servers import free_port
from tests.waiting import DEADLINE, wait_until


class ExampleSite(ExitStack):
    def __init__(self, directory, database_server):
        super().__init__()
        self.directory = directory
        self._numbers = itertools.count(1)
        self.env = {
            "DJANGO_SETTINGS_MODULE": "example_project.settings",
            "DATA_DIR": str(directory),
            "DATABASE_URL": "",
        }
        if database_server:
            name = f"example_{uuid.uuid4().hex}"
            database_server.create_database(name)
            self.env["DATABASE_URL"] = database_server.url(name)

    def start(self, *arguments):
        log_path = self.directory / f"process-{next(self._numbers)}.log"
        process = Process([sys.executable, "manage.py", *arguments], log_path, env=self.env)
        self.callback(lambda: print(process.log))  # Shown if the test fails.
        return self.enter_context(process)

    def run(self, *arguments):
        process = self.start(*arguments)
        assert process.wait() == 0, process.log
        return process.log

    def shell(self, code):
        """Run Python with the models and `wait_until`, and return the last line that it printed."""
        code = f"from tests.waiting import wait_until; {code}"
        return self.run("shell", "--command", code).splitlines()[-1]

    def start_demo(self):
        """Start `manage.py demo`, and read the address and the login off its screen."""
        demo = self.start("demo", "--port", free_port())
        self.url = demo.wait_for_log(r"Site +(\S+)/")[1]
        self.username = demo.wait_for_log(r"Username +(\S+)")[1]
        self.password = demo.wait_for_log(r"Password +(\S+)\n")[1]
        return demo

    def sent_mail(self):
        return "".join(path.read_text() for path in self.directory.glob("mail/*"))


class Visitor:
    """Someone with a browser that keeps cookies and follows redirects, but runs no scripts."""

    def __init__(self, site):
        self.site = site
        self.cookies = CookieJar()
        self.opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(self.cookies))

    def get(self, path, data=None):
        with self.opener.open(self.site.url + path, data, DEADLINE) as response:
            self.path = response.url.removeprefix(self.site.url)
            return response.read().decode()

    def post(self, path, **fields):
        [token] = (cookie.value for cookie in self.cookies if cookie.name == "csrftoken")
        return self.get(path, urlencode({**fields, "csrfmiddlewaretoken": token}).encode())

    def log_in(self, username, password):
        self.get("/login/")
        self.post("/login/", username=username, password=password)
        assert self.path == "/"
        return self

    def reload_until(self, text):
        return wait_until(lambda: text in (page := self.get(self.path)) and page, interval=0.2)
