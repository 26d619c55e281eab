"""Turns a Celery message into the columns of a task's row, and back into a request.

The arguments become the row's payload, which the admin shows. The rest is an `Envelope`, which is
kept among the stored options. Only `Envelope.open` decodes what a serializer has made.
"""

import base64
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any
from zlib import crc32

import msgspec
from celery.utils.saferepr import saferepr
from kombu import compression, serialization
from kombu.exceptions import KombuError
from kombu.utils import json

from django_bgtasks import codec
from django_bgtasks.codec.plain import dump_if_plain
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.store.calls import StoredOptions

# The envelope of a call that did not come through Celery.
NO_MESSAGE = "{}"
_JSON = "application/json"
_NO_ARGUMENTS = "[[],{}]"
_NO_CANVAS = dict.fromkeys(["callbacks", "errbacks", "chain", "chord"])
_NO_CANVAS_TEXT = json.dumps(_NO_CANVAS).encode()
# Headers are left out of the row while they have these values.
_USUAL_HEADERS: dict[str, object] = {
    **dict.fromkeys(["shadow", "eta", "expires", "group", "group_index", "parent_id"]),
    "lang": "py",
    "retries": 0,
    "timelimit": [None, None],
    "argsrepr": "()",
    "kwargsrepr": "{}",
    "ignore_result": False,
    "replaced_task_nesting": 0,
    "stamped_headers": None,
    "stamps": {},
}
_split = msgspec.json.Decoder(tuple[msgspec.Raw, msgspec.Raw, msgspec.Raw]).decode

Request = dict[str, Any]


class Envelope(msgspec.Struct):
    """Holds all of a message but its arguments. In `body` it may hold those too."""

    headers: dict[str, Any] = {}
    properties: dict[str, Any] = {}
    # The callbacks, the chain and the chord, as JSON.
    canvas: str | None = None
    # A body that is not plain JSON, in base 64. The payload then only shows its arguments.
    body: str | None = None
    content_type: str = _JSON
    content_encoding: str = "utf-8"
    # The checksum of that payload, which tells whether someone has corrected it since.
    shown: int = 0
    # Whether the sender had no code for the task, and so could not apply its options.
    is_blind: bool = False

    @classmethod
    def of(cls, stored: StoredOptions) -> "Envelope":
        text = stored.message or NO_MESSAGE
        # kombu's decoder is slower, and is needed only for its own tags and for odd numbers.
        if "__type__" not in text:
            with suppress(msgspec.DecodeError):
                return _decode_envelope(text)
        return cls(**json.loads(text))

    def encode(self) -> str:
        fields = {name: value for name, value in msgspec.structs.asdict(self).items() if value}
        if self.body is None:
            del fields["content_type"], fields["content_encoding"]
        return str(json.dumps(fields, separators=(",", ":")))

    def open(self, payload: str, accept: Collection[str]) -> Request:
        """Return the message as Celery's tracer takes it, or raise unless its type is accepted."""
        if self.body is not None:
            args, kwargs, canvas = self._load_body(base64.b64decode(self.body), accept)
            if crc32(payload.encode()) != self.shown:
                args, kwargs = codec.decode_call(payload)
        elif not self.headers or codec.needs_database(payload) or _is_plain(payload, accept):
            # Either it is ours, from a schedule or a person, or our quicker decoder reads it alike.
            args, kwargs = codec.decode_call(payload)
            canvas = self.canvas and serialization.loads(self.canvas, _JSON, "utf-8", accept=accept)
        else:
            text = f"{payload[:-1]},{self.canvas or 'null'}]"
            args, kwargs, canvas = serialization.loads(text, _JSON, "utf-8", accept=accept)
        return {**self.as_request(), **(canvas or _NO_CANVAS), "args": args, "kwargs": kwargs}

    def as_request(self) -> Request:
        """Return what is known of the request without decoding the body."""
        properties = self.properties
        return {
            **_USUAL_HEADERS,
            "stamps": {},
            **self.headers,
            "properties": properties,
            "reply_to": properties.get("reply_to"),
            "correlation_id": properties.get("correlation_id"),
            "delivery_info": {
                "exchange": "",
                "routing_key": None,
                **properties.get("delivery_info", {}),
                "priority": properties.get("priority"),
                "redelivered": False,
            },
        }

    def _load_body(self, body: bytes | str, accept: Collection[str]) -> Any:
        if method := self.headers.get("compression"):
            body = compression.decompress(body, method)
        return serialization.loads(body, self.content_type, self.content_encoding, accept=accept)


_decode_envelope = msgspec.json.Decoder(Envelope).decode


def _is_plain(payload: str, accept: Collection[str]) -> bool:
    # kombu has no public way to tell whether a project has registered a JSON decoder of its own.
    is_standard = serialization.registry._decoders[_JSON] is json.loads
    return is_standard and _JSON in accept and "__type__" not in payload


def split(message: Mapping[str, Any], accept: Collection[str]) -> tuple[str, Envelope]:
    """Return the payload and the envelope of a message that kombu has prepared."""
    headers = {
        name: value
        for name, value in message["headers"].items()
        if name not in _USUAL_HEADERS or value != _USUAL_HEADERS[name]
    }
    properties = {name: value for name, value in message["properties"].items() if value is not None}
    envelope, body = Envelope(headers, properties), message["body"]
    if message["content-type"] == _JSON and "compression" not in headers:
        with suppress(msgspec.DecodeError, Undecodable):
            args, kwargs, canvas = map(bytes, _split(body))
            payload = (b"[%b,%b]" % (args, kwargs)).decode()
            # Our codec would take a key of the caller's for one of its tags.
            if not codec.needs_database(payload) and codec.decode_call(payload):
                envelope.canvas = None if canvas == _NO_CANVAS_TEXT else canvas.decode()
                return payload, envelope
    envelope.content_type = message["content-type"]
    envelope.content_encoding = message["content-encoding"]
    data = body.encode() if isinstance(body, str) else body
    envelope.body = base64.b64encode(data).decode()
    payload = _NO_ARGUMENTS
    # The sender reads back what it has just made, so that the admin never has to.
    with suppress(KombuError, TypeError, ValueError):
        args, kwargs, _ = envelope._load_body(data, accept)
        payload = _shown_call(args, kwargs)
    envelope.shown = crc32(payload.encode())
    return payload, envelope


def shown(value: object) -> object:
    """Return a value if it is plain JSON, and otherwise its description, for people to read."""
    if dump_if_plain(value, (value,)):
        return value
    return saferepr(value, maxlen=1000).encode(errors="backslashreplace").decode()


def _shown_call(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    return codec.encode_call([*map(shown, args)], {k: shown(v) for k, v in kwargs.items()})
