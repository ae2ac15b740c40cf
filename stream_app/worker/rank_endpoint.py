"""`POST /rank`: one search or a list of them, in any message format."""

import asyncio
import json
from typing import Any

import msgspec
from aiohttp import web

from stream_app.config.settings import Settings
from stream_app.messages.codecs import Codec, Encoder, get_codec
from stream_app.serving.ranking_pipeline import RankingPipeline
from stream_app.worker.http_server import BodyReader, HttpError
from stream_app.worker.request_batcher import RankOptions, RequestBatcher

MAX_LIST_LENGTH = 1000
SCHEMA_TIMEOUT_SECONDS = 5
_BOOLEANS = {"": True, "true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_LIST_DECODERS: dict[str, Any] = {
    "json": msgspec.json.Decoder(list[msgspec.Raw]),
    "msgpack": msgspec.msgpack.Decoder(list[msgspec.Raw]),
}
_MSGPACK_ARRAY_MARKERS = (*range(0x90, 0xA0), 0xDC, 0xDD)


class RankEndpoint:
    """Answers in the request's format, without waiting for Kafka.

    That is MessagePack if the Content-Type says so, the topics' format if the body has a schema registry's prefix,
    and otherwise JSON.
    """

    def __init__(self, settings: Settings, pipeline: RankingPipeline, batcher: RequestBatcher) -> None:
        self._pipeline, self._batcher, self._body_reader = pipeline, batcher, BodyReader()
        self._json_codec, self._msgpack_codec = get_codec("json"), get_codec("msgpack")
        self._topic_codec = get_codec(settings)
        self._encoders: dict[Codec, Encoder] = {
            codec: codec.create_encoder(pipeline.definition, "ranking", settings.topics.ranked)
            for codec in (self._json_codec, self._msgpack_codec, self._topic_codec)
        }

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        if not self._pipeline.caught_up:
            raise HttpError(503, "The catalog or the user history is still loading.", {"Retry-After": "1"})
        explain, journal = False, True
        if request.raw_path != "/rank":
            explain = _parse_boolean(request, "explain", default=False)
            journal = _parse_boolean(request, "journal", default=not explain)
        body = await self._body_reader.read_body(request)
        codec = self._msgpack_codec if "msgpack" in request.headers.get("Content-Type", "") else self._json_codec
        values = _split_list(body, codec.name)
        if body.startswith(b"\0") and self._topic_codec.registry_config:
            codec = self._topic_codec
            await _wait_for_schema(codec, body)
        options = RankOptions(codec, journal, explain)
        results = await self._batcher.rank_records([body] if values is None else values, options)
        answer: Any = results[0] if values is None else _flatten_results(results)
        if values is None:
            if isinstance(answer, str) or not answer:
                raise HttpError(400, answer or "The transform of searches gives no search for this record.")
            answer = answer[0] if len(answer) == 1 else answer
        if codec.registry_config and (explain or isinstance(answer, list)):  # the ranking's schema has neither
            codec = self._json_codec
        return web.Response(body=self._encoders[codec](answer), content_type=f"application/{codec.name}")


def _parse_boolean(request: web.BaseRequest, name: str, *, default: bool) -> bool:
    if (text := request.query.get(name)) is None:
        return default
    if text.lower() not in _BOOLEANS:
        raise HttpError(400, f"Expected true or false for the query parameter {name}.")
    return _BOOLEANS[text.lower()]


def _split_list(body: bytes, format_name: str) -> list[bytes] | None:
    """Return the encoded elements of `body`, or None if it is not an array. Raises HttpError."""
    if not body or not (body.lstrip()[:1] == b"[" if format_name == "json" else body[0] in _MSGPACK_ARRAY_MARKERS):
        return None
    try:
        elements = _LIST_DECODERS[format_name].decode(body)
    except (msgspec.DecodeError, RecursionError) as error:
        try:  # as the JSON codec does, accept the NaN and Infinity that Python's encoder writes
            elements = [json.dumps(element).encode() for element in json.loads(body)[: MAX_LIST_LENGTH + 1]]
        except ValueError, RecursionError:
            raise HttpError(400, f"Expected a list of searches: {error}") from None
    if len(elements) > MAX_LIST_LENGTH:
        raise HttpError(413, f"The list is over the limit of {MAX_LIST_LENGTH:,} searches.")
    return list(map(bytes, elements))


def _flatten_results(results: list[list[Any] | str]) -> list[Any]:
    """Return the rankings in order, with an `error` object in the position of each invalid record."""
    return [answer for result in results for answer in ([{"error": result}] if isinstance(result, str) else result)]


async def _wait_for_schema(codec: Codec, value: bytes) -> None:
    try:
        async with asyncio.timeout(SCHEMA_TIMEOUT_SECONDS):
            while codec.count_ready([value]) == 0:
                await asyncio.sleep(0.01)
    except TimeoutError:
        raise HttpError(
            503, "The schema registry has not returned the search's schema.", {"Retry-After": "1"}
        ) from None
