"""A cache in front of Confluent's schema registry client, whose requests can run in the background."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

lazy from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from stream_app.config.settings import SchemaRegistryConfig
from stream_app.errors import InvalidMessageError
from stream_app.messages.codecs.base import SchemaUnavailableError

logger = logging.getLogger(__name__)

PREFIX_BYTES = 5  # a zero byte, then the schema id
_REQUEST_TIMEOUT_SECONDS = 5
_RETRY_SECONDS = 1
_INVALID_ID_SECONDS = 30  # how long an id stays known as invalid; it may be registered later
_MAX_CACHED_FAILURES = 10_000
_NOT_FOUND_CODES = (40401, 40402, 40403)  # subject, version, schema


class _Request:
    """A call that runs in the background, and is repeated when asked for some time after it has failed."""

    def __init__(self, executor: ThreadPoolExecutor, call: Callable[[], Any]) -> None:
        self._executor, self._call = executor, call
        self._finished_at = 0.0
        self._result: Any = None
        self._future: Future[Any] = executor.submit(self._run)

    @property
    def has_failed(self) -> bool:
        return self._future.done() and self._future.exception() is not None

    def poll(self) -> bool:
        """Return whether `get_result` would end at once, with a result or an InvalidMessageError."""
        if not self._future.done():
            return False
        if (error := self._future.exception()) is None:
            return True
        is_invalid = isinstance(error, InvalidMessageError)
        if time.monotonic() > self._finished_at + (_INVALID_ID_SECONDS if is_invalid else _RETRY_SECONDS):
            self._future = self._executor.submit(self._run)
            return False
        return is_invalid

    def get_result(self) -> Any:
        """Wait for the call, and return its result or raise its error."""
        if self._result is not None:
            return self._result
        if self.has_failed and not isinstance(self._future.exception(), InvalidMessageError):
            self.poll()
        if error := self._future.exception():
            raise type(error)(*error.args)  # a shared instance would accumulate tracebacks
        return self._future.result()

    def _run(self) -> Any:
        try:
            self._result = self._call()
            return self._result
        finally:
            self._finished_at = time.monotonic()


class SchemaRegistry:
    """Schemas of `schema_type`, each compiled once by `compile_schema` and then kept, so they outlast an outage."""

    def __init__(
        self,
        config: SchemaRegistryConfig,
        schema_type: str,
        compile_schema: Callable[[str, list[tuple[str, str]]], Any] | None = None,
    ) -> None:
        """`compile_schema` gets a schema's text, and the name and text of its references, dependencies first."""
        self._url, self._schema_type, self._compile_schema = config.url, schema_type, compile_schema
        self._format = "serialized" if schema_type == "PROTOBUF" else None  # a descriptor, not .proto text
        options: dict[str, Any] = {"url": config.url, "timeout": _REQUEST_TIMEOUT_SECONDS, "max.retries": 0}
        if config.username:
            options["basic.auth.user.info"] = f"{config.username}:{config.password}"
        if config.ca_file:
            options["ssl.ca.location"] = config.ca_file
        self._client = SchemaRegistryClient(options)
        logging.getLogger("httpx2").setLevel(logging.WARNING)
        self._executor = ThreadPoolExecutor(2, "schema-registry")
        self._compiled: dict[bytes, Any] = {}  # by prefix
        self._lookups: dict[bytes, _Request] = {}
        self._registrations: dict[tuple[str, str], _Request] = {}

    def get_compiled_schema(self, value: bytes) -> Any:
        """Return the compiled schema that the prefix of `value` names. Blocks if it is not cached."""
        prefix = value[:PREFIX_BYTES]
        return self._compiled.get(prefix) or self._start_lookup(prefix).get_result()

    def start_registration(self, topic: str, schema_text: str) -> Callable[[], bytes]:
        """Register `schema_text` for the values of `topic`. Returns the function that waits for its prefix."""
        if (key := (f"{topic}-value", schema_text)) not in self._registrations:
            self._registrations[key] = _Request(self._executor, lambda: self._register_schema(*key))
        return self._registrations[key].get_result

    def count_ready(self, values: Iterable[bytes | None]) -> int | None:
        """See `Codec.count_ready`. Nothing is ready until the schemas of all encoders are registered."""
        is_registered = all([request.poll() for request in list(self._registrations.values())])  # noqa: C419
        ready_count = None if is_registered else 0
        for index, value in enumerate(values if self._compile_schema else ()):
            if has_prefix(value) and (prefix := (value or b"")[:PREFIX_BYTES]) not in self._compiled:
                is_ready = self._start_lookup(prefix).poll()
                ready_count = index if ready_count is None and not is_ready else ready_count
        return ready_count

    def check_connection(self) -> None:
        """Raise SchemaUnavailableError unless the registry responds and accepts the credentials."""
        try:
            self._client.get_subjects(limit=1)
        except Exception as error:
            raise self._describe_failure("list subjects", error) from None

    def _start_lookup(self, prefix: bytes) -> _Request:
        if (request := self._lookups.get(prefix)) is None:
            if len(self._lookups) > _MAX_CACHED_FAILURES:
                self._lookups = {key: other for key, other in self._lookups.items() if not other.has_failed}
            request = self._lookups[prefix] = _Request(self._executor, lambda: self._fetch_and_compile(prefix))
        return request

    def _fetch_and_compile(self, prefix: bytes) -> Any:
        schema_id = int.from_bytes(prefix[1:])
        try:
            schema = self._client.get_schema(schema_id, fmt=self._format)
            references = self._fetch_references(schema, {})
        except Exception as error:  # httpx, ssl and the client share no base class
            if isinstance(error, SchemaRegistryError) and error.error_code in _NOT_FOUND_CODES:
                raise InvalidMessageError(f"The schema registry has no schema with the id {schema_id}") from None
            failure = self._describe_failure(f"get the schema {schema_id}", error)
            logger.error("%s", failure)
            raise failure from None
        if (schema_type := schema.schema_type or "AVRO") != self._schema_type:
            raise InvalidMessageError(
                f"Expected {self._schema_type}, got the {schema_type} schema {schema_id}: check JUGGLER_FORMAT"
            )
        assert self._compile_schema
        try:
            self._compiled[prefix] = self._compile_schema(schema.schema_str or "", list(references.items()))
        except Exception as error:
            raise InvalidMessageError(f"The schema {schema_id} cannot be compiled: {error}") from None
        return self._compiled[prefix]

    def _fetch_references(self, schema: Any, texts: dict[str, str]) -> dict[str, str]:
        for reference in schema.references or ():
            if reference.name not in texts:
                other = self._client.get_version(reference.subject, reference.version, True, self._format).schema
                self._fetch_references(other, texts)
                texts[reference.name] = other.schema_str or ""
        return texts

    def _register_schema(self, subject: str, schema_text: str) -> bytes:
        schema = Schema(schema_text, self._schema_type)
        try:
            try:
                schema_id = self._client.register_schema(subject, schema)
            except SchemaRegistryError as refusal:  # a read-only account can use what an operator has registered
                try:
                    schema_id = self._client.lookup_schema(subject, schema).schema_id or 0
                except SchemaRegistryError:
                    raise refusal from None
        except Exception as error:
            failure = self._describe_failure(f"register the schema of {subject}", error)
            logger.error("%s", failure)
            raise failure from None
        return b"\0" + schema_id.to_bytes(PREFIX_BYTES - 1)

    def _describe_failure(self, action: str, error: Exception) -> SchemaUnavailableError:
        advice = "Check JUGGLER_SCHEMA_REGISTRY."
        if isinstance(error, SchemaRegistryError) and error.http_status_code in (401, 403):
            advice = "Check JUGGLER_SCHEMA_REGISTRY_USERNAME, its password and its permissions."
        elif isinstance(error, SchemaRegistryError) and error.http_status_code == 409:
            advice = "Use another topic, or relax the subject's compatibility level."
        cause = (str(error) or type(error).__name__)[:300]
        return SchemaUnavailableError(f"Cannot {action} at the schema registry {self._url}: {cause}. {advice}")


def has_prefix(value: bytes | None) -> bool:
    """Return whether `value` starts with a schema id, in Confluent's wire format."""
    return value is not None and len(value) >= PREFIX_BYTES and value[0] == 0
