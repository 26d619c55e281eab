"""Calls the catalogue service. There is no retry loop here, because the queue retries."""

import json
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from django.conf import settings

from django_bgtasks import Fail, Retry

# The service is local, so a proxy named in the environment could not reach it.
opener = build_opener(ProxyHandler({}))


def call(method, path, value=None):
    body = None if value is None else json.dumps(value).encode()
    request = Request(settings.CATALOGUE_URL + path, body, method=method)
    try:
        with opener.open(request, timeout=10) as response:
            return json.load(response)
    except (OSError, HTTPException, json.JSONDecodeError) as error:
        if isinstance(error, HTTPError) and error.code < 500 and error.code != 429:
            raise Fail(f"The catalogue refused {method} {path}: {error}") from error
        raise Retry from error  # It is down or busy, or its reply was cut short.
