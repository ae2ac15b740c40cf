"""Kafka clients configured from the settings. Each is closed within a timeout, even while the brokers are down."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import create_conn

from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.kafka import aiokafka_compat
from stream_app.kafka.tokens import TokenError, TokenProvider

CONNECT_TIMEOUT_SECONDS = 10
CLOSE_TIMEOUT_SECONDS = 2
_DIAGNOSIS_TIMEOUT_SECONDS = 2

#: What a client raises when the cluster, and not the caller, is at fault.
CLIENT_ERRORS = (errors.KafkaError, OSError)


class KafkaError(JugglerError):
    """Kafka cannot be used as it is configured."""


class KafkaUnreachableError(KafkaError):
    """No broker responds. Unlike its base class, this may be transient."""


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a command's `coroutine` on a new event loop, and turn a client's error into a KafkaError."""
    try:
        return uvloop.run(coroutine)
    except (errors.KafkaError, TimeoutError) as error:
        raise KafkaError(f"A request to Kafka failed: {error!r}.") from None


@asynccontextmanager
async def open_producer(settings: Settings, **options: Any) -> AsyncIterator[AIOKafkaProducer]:
    """Yield an idempotent producer with aiokafka's `options`. Await every delivery: closing waits only briefly."""
    producer = AIOKafkaProducer(
        **_build_connection_options(settings),
        enable_idempotence=True,
        compression_type=None if settings.kafka_compression == "none" else settings.kafka_compression,
        max_request_size=2**30,  # the topic's own limit applies
        **options,
    )
    async with _run_client(producer, settings):
        yield producer


@asynccontextmanager
async def open_consumer(settings: Settings, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
    """Yield a consumer with aiokafka's `options`, which skips aborted transactions and never commits by itself."""
    consumer = AIOKafkaConsumer(
        **_build_connection_options(settings),
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        client_rack=settings.kafka_rack,
        **options,
    )
    async with _run_client(consumer, settings):
        yield consumer


@asynccontextmanager
async def open_admin_client(settings: Settings) -> AsyncIterator[AIOKafkaAdminClient]:
    """Yield an admin client. Like the other two, raises KafkaError with the cause if it cannot connect."""
    admin_client = AIOKafkaAdminClient(**_build_connection_options(settings))
    async with _run_client(admin_client, settings):
        yield admin_client


def _build_connection_options(settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": settings.kafka.split(","),
        "client_id": settings.kafka_client_id,
        "request_timeout_ms": round(settings.kafka_request_timeout * 1000),
        "security_protocol": "PLAINTEXT",
    }
    uses_token = settings.kafka_mechanism in ("OAUTHBEARER", "AWS_MSK_IAM")
    uses_sasl = uses_token or settings.kafka_username
    if settings.kafka_tls or (settings.kafka_tls is None and (settings.kafka_ca or settings.kafka_cert or uses_sasl)):
        try:
            context = ssl.create_default_context(cafile=settings.kafka_ca)
            if settings.kafka_cert:
                context.load_cert_chain(settings.kafka_cert, settings.kafka_key, password="")
        except OSError as error:
            raise KafkaError(f"JUGGLER_KAFKA_CA, _CERT and _KEY must be unencrypted PEM files: {error}") from None
        options |= {"security_protocol": "SSL", "ssl_context": context}
    if uses_sasl:
        options["security_protocol"] = f"SASL_{options['security_protocol']}"
    if uses_token:
        options |= {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": TokenProvider(settings)}
    elif uses_sasl:
        options |= {
            "sasl_mechanism": settings.kafka_mechanism,
            "sasl_plain_username": settings.kafka_username,
            "sasl_plain_password": settings.kafka_password,
        }
    return options


@asynccontextmanager
async def _run_client(client: Any, settings: Settings) -> AsyncIterator[None]:
    aiokafka_compat.apply_patches()
    try:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                await client.start()
        except CLIENT_ERRORS as error:
            raise await _diagnose_connection(settings, error) from None
        yield
    finally:
        stop = client.close if isinstance(client, AIOKafkaAdminClient) else client.stop
        for close in (stop, aiokafka_compat.get_network_client(client).close):
            # A task and not a timeout, since aiokafka's clients wait for an unreachable broker even when cancelled.
            task = asyncio.ensure_future(close())
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([task], timeout=CLOSE_TIMEOUT_SECONDS)
            task.cancel()


async def _diagnose_connection(settings: Settings, cause: Exception) -> KafkaError:
    """aiokafka only logs why it could not connect, so connect once more to get the exception."""
    options = _build_connection_options(settings)
    host, _, port = options.pop("bootstrap_servers")[0].rpartition(":")
    cluster = f"Kafka at {settings.kafka}"
    try:
        if token_provider := options.get("sasl_oauth_token_provider"):
            await token_provider.token()
        async with asyncio.timeout(_DIAGNOSIS_TIMEOUT_SECONDS):
            (await create_conn(host.strip("[]"), int(port), **options)).close()
    except TokenError as error:
        return KafkaError(error.args[0])
    except (errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError) as error:
        credentials = {
            "OAUTHBEARER": "the token's issuer, audience and scope,",
            "AWS_MSK_IAM": "the IAM policy, JUGGLER_KAFKA_AWS_REGION",
        }.get(settings.kafka_mechanism, "JUGGLER_KAFKA_USERNAME, JUGGLER_KAFKA_PASSWORD")
        return KafkaError(
            f"{cluster} refused the login ({type(error).__name__}). Check {credentials} and JUGGLER_KAFKA_MECHANISM."
        )
    except ssl.SSLCertVerificationError as error:
        return KafkaError(
            f"{cluster} has a certificate that is not trusted ({error.verify_message}). "
            "Set JUGGLER_KAFKA_CA to the file of its certificate authority."
        )
    except CLIENT_ERRORS as error:
        cause = error
    return KafkaUnreachableError(
        f"{cluster} does not answer over {options['security_protocol']} "
        f"({str(cause) or type(cause).__name__}). Check JUGGLER_KAFKA and its TLS and SASL "
        "settings, or run `juggler services` for a local one."
    )
