"""The API reads and writes JSON only, whatever the project's other views do."""

from typing import IO

import msgspec
from rest_framework import exceptions, parsers, renderers
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.request import Request

from django_bgtasks.presentation import arguments


class JSONParser(parsers.JSONParser):
    """Parses a JSON object, but leaves `args` and `kwargs` as text.

    The task's annotations parse those later, so that a `Decimal` keeps every digit.
    """

    def parse(self, stream: IO[bytes], *args: object, **kwargs: object) -> dict[str, object]:
        try:
            texts = arguments.load(stream.read().decode("utf-8-sig"), dict[str, msgspec.Raw])
        except ValueError as error:
            message = f"The body must be a JSON object in UTF-8. {error}"
            raise exceptions.ParseError(message) from None
        return {
            name: text if name in ("args", "kwargs") else parsed(text, name)
            for name, text in texts.items()
        }


def parsed(value: object, name: str) -> object:
    """Return the value of a body's field, parsing it if it is still text."""
    try:
        return arguments.load(value) if isinstance(value, msgspec.Raw) else value
    except ValueError as error:
        raise exceptions.ValidationError({name: [f"It cannot be read. {error}"]}) from None


class JSONRenderer(renderers.JSONRenderer):
    """Renders with msgspec, which knows the structs of `presentation.serializers`."""

    def render(self, data: object, *args: object, **kwargs: object) -> bytes:
        return b"" if data is None else msgspec.json.encode(data, enc_hook=str)


class JSONNegotiation(DefaultContentNegotiation):
    """Answers in JSON whatever the `Accept` header says, and takes any JSON media type."""

    def select_parser(self, request: Request, parsers: object) -> JSONParser:
        media_type = request.content_type.partition(";")[0].strip().lower()
        if media_type != "application/json" and not media_type.endswith("+json"):
            advice = "Send JSON, with the header Content-Type: application/json."
            raise exceptions.UnsupportedMediaType(media_type, advice)
        return JSONParser()

    def select_renderer(self, *args: object, **kwargs: object) -> tuple[JSONRenderer, str]:
        return JSONRenderer(), JSONRenderer.media_type
