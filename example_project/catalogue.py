"""Simulates a third party's web service, which is slow and fails at random.

POST /exports                  opens an export, and returns its id
PUT  /exports/ID/books/BOOK    receives a book
GET  /accounts/ID/prices/BOOK  quotes a price; 429 beyond two calls at once for an account
GET  /accounts/ID/stock/BOOK   counts the copies in the warehouse
GET  /ratings/BOOK,BOOK,...    gives each book's rating
GET  /stats                    what it has received so far
"""

import json
import random
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CALLS_PER_ACCOUNT = 2


class Catalogue(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0, *, failure_rate=0.005, delay=0.04, seed=None):
        super().__init__(("127.0.0.1", port), Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failure_rate = failure_rate
        self.delay = delay
        self.random = random.Random(seed)
        self.exports = defaultdict(list)
        self.failures = 0
        self.calls_now = Counter()
        self.most_calls_at_once = Counter()
        self.lock = threading.Lock()

    @contextmanager
    def in_background(self):
        with self:
            threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()

    def answer(self, method, path):
        """Return the status and the body of the reply."""
        if path == "/stats":
            return HTTPStatus.OK, self.stats()
        with self.lock:
            if self.random.random() < self.failure_rate:
                self.failures += 1
                return HTTPStatus.SERVICE_UNAVAILABLE, None
        match method, path.strip("/").split("/"):
            case "POST", ["exports"]:
                return HTTPStatus.CREATED, uuid.uuid4().hex
            case "PUT", ["exports", export, "books", book]:
                with self.lock:
                    self.exports[export].append(book)
                time.sleep(self.delay)
                return HTTPStatus.OK, None
            case "GET", ["accounts", account, "prices", book]:
                return self.quote(account, book)
            case "GET", ["accounts", _, "stock", book]:
                time.sleep(self.delay * 2)
                return HTTPStatus.OK, random.Random(book).randrange(10)
            case "GET", ["ratings", books]:
                time.sleep(self.delay * 4)
                return HTTPStatus.OK, [random.Random(n).randint(1, 5) for n in books.split(",")]
        return HTTPStatus.NOT_FOUND, None

    def quote(self, account, book):
        with self.lock:
            self.calls_now[account] += 1
            calls = self.calls_now[account]
            self.most_calls_at_once |= {account: calls}
        time.sleep(self.delay * 10)
        with self.lock:
            self.calls_now[account] -= 1
        if calls > CALLS_PER_ACCOUNT:
            return HTTPStatus.TOO_MANY_REQUESTS, None
        return HTTPStatus.OK, f"{random.Random(book).randrange(5, 40)}.99"

    def stats(self):
        with self.lock:
            return {
                "exports": {
                    export: {"books": len(set(books)), "repeats": len(books) - len(set(books))}
                    for export, books in self.exports.items()
                },
                "failures": self.failures,
                "most_calls_at_once": dict(self.most_calls_at_once),
            }


class Request(BaseHTTPRequestHandler):
    def reply(self):
        with suppress(ConnectionError):  # A worker may be killed in the middle of a call.
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = self.server.answer(self.command, self.path)
            body = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = reply

    def log_message(self, *args):
        pass
