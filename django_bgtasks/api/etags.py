"""Makes and checks ETags.

An ETag has two digests: of the fields that people edit, and of those that change on their own.
`If-Match` compares only the first. Otherwise a task that reports progress, or a schedule that
runs every second, could never be changed with it.
"""

import msgspec
from django.utils.crypto import salted_hmac
from django.utils.http import parse_etags
from rest_framework.request import Request
from rest_framework.response import Response

from django_bgtasks.api.base import HTTPError

# The fields of a task or a schedule that change without anyone's edit.
VOLATILE = {"progress", "next_run_at", "run_count", "last_run_at", "last_task_id"}
VOLATILE |= {"skip_count", "last_skipped_at"}


def of(data: msgspec.Struct, payload: str) -> str:
    """Return the ETag. It covers the unmasked `payload`, so that a new secret counts as an edit."""
    fields = msgspec.structs.asdict(data)
    volatile = [fields.pop(name) for name in list(fields) if name in VOLATILE]
    return f'"{_digest([fields, payload])}-{_digest(volatile)}"'


def check(request: Request, etag: str) -> None:
    """Raise unless `If-Match` allows a change. The caller holds the row's lock."""
    header = request.headers.get("If-Match", "*")
    if header.strip() != "*" and _edited(etag) not in map(_edited, header.split(",")):
        raise HTTPError(412, "It has changed since that ETag. Fetch it again.")


def respond(request: Request, data: msgspec.Struct, etag: str) -> Response:
    """Answer with `data`, or with a 304 if the caller has it already."""
    known = parse_etags(request.headers.get("If-None-Match", ""))
    if request.method in ("GET", "HEAD") and {etag, f"W/{etag}", "*"}.intersection(known):
        return Response(status=304, headers={"ETag": etag})
    return Response(data, headers={"ETag": etag})


def _edited(tag: str) -> str:
    # Compressing middleware and proxies mark a tag as weak, and shells strip its quotes.
    return tag.strip().removeprefix("W/").strip('"').partition("-")[0]


def _digest(value: object) -> str:
    # Keyed, or a tag would let its reader test guesses at a secret.
    return salted_hmac(__name__, msgspec.json.encode(value), algorithm="sha256").hexdigest()[:16]
