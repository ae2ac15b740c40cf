"""Tokens for SASL/OAUTHBEARER: from an OAuth server, from a file, or signed with AWS credentials for Amazon MSK."""

import asyncio
import os
import re
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote_plus

import msgspec
from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
lazy import aiohttp
lazy from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

from stream_app.config.settings import Settings, SettingsError
from stream_app.runtime.extras import require_extra

_REFRESH_FRACTION = 0.8  # of a token's lifetime
_REQUEST_TIMEOUT_SECONDS = 5


class TokenError(errors.KafkaError):  # type: ignore[misc]
    """No token could be obtained. aiokafka treats it as a failed connection, and retries."""


class _Token(NamedTuple):
    text: str
    refresh_at: float  # epoch seconds
    expires_at: float


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = 60  # the field is optional in OAuth


_cached_tokens: dict[tuple[object, ...], _Token] = {}  # shared by all clients of the process


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Gives each new connection a valid token. A broker closes a connection whose token has expired."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fetch_token: Callable[[], Awaitable[tuple[str, float]]] = self._request_oauth_token
        self._cache_key: tuple[object, ...] = (
            settings.kafka_token_url,
            settings.kafka_token_scope,
            settings.kafka_username,
            settings.kafka_password,
        )
        if settings.kafka_mechanism == "AWS_MSK_IAM":
            require_extra("aws", "aws_msk_iam_sasl_signer", "JUGGLER_KAFKA_MECHANISM=AWS_MSK_IAM")
            self._region = get_aws_region(settings)
            self._fetch_token, self._cache_key = self._sign_msk_token, (self._region,)

    def extensions(self) -> dict[str, str]:
        return dict(self._settings.kafka_sasl_extensions or {})

    async def token(self) -> str:
        """Return a cached token, or a new one once 80% of its lifetime has passed. Raises TokenError."""
        if path := self._settings.kafka_token_file:
            return Path(path).read_text().strip()  # read each time, since its owner rotates it
        cached, now = _cached_tokens.get(self._cache_key), time.time()
        if cached and now < cached.refresh_at:
            return cached.text
        try:
            text, lifetime = await self._fetch_token()
        except TokenError:
            if cached and time.time() < cached.expires_at:
                return cached.text
            raise
        _cached_tokens[self._cache_key] = _Token(text, now + lifetime * _REFRESH_FRACTION, now + lifetime)
        return text

    async def _request_oauth_token(self) -> tuple[str, float]:
        """Return a token and its lifetime in seconds, by the client credentials grant (RFC 6749, section 4.4)."""
        settings, url = self._settings, self._settings.kafka_token_url or ""
        credentials = f"{quote_plus(settings.kafka_username or '')}:{quote_plus(settings.kafka_password or '')}"
        headers = {"Authorization": f"Basic {b64encode(credentials.encode()).decode()}"}
        form = {"grant_type": "client_credentials"}
        if settings.kafka_token_scope:
            form["scope"] = settings.kafka_token_scope
        timeout = aiohttp.ClientTimeout(_REQUEST_TIMEOUT_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout) as session,
                session.post(url, data=form, headers=headers, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise TokenError(
                        f"The token endpoint {url} responded with HTTP {response.status}. Check "
                        "JUGGLER_KAFKA_USERNAME, JUGGLER_KAFKA_PASSWORD and JUGGLER_KAFKA_TOKEN_SCOPE."
                    )
                body = msgspec.json.decode(await response.read(), type=_TokenResponse, strict=False)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise TokenError(
                f"The token endpoint {url} gave no token ({str(error) or type(error).__name__}). "
                "Check JUGGLER_KAFKA_TOKEN_URL."
            ) from None
        return body.access_token, body.expires_in

    async def _sign_msk_token(self) -> tuple[str, float]:
        try:
            text, expires_at_ms = await asyncio.to_thread(MSKAuthTokenProvider.generate_auth_token, self._region)
        except Exception as error:  # the signer and botocore share no base class
            raise TokenError(
                f"Cannot sign a token for MSK in {self._region} ({type(error).__name__}). "
                "Check the AWS credentials of this process."
            ) from None
        return text, expires_at_ms / 1000 - time.time()


def get_aws_region(settings: Settings) -> str:
    """Return the region of the MSK cluster: from the settings, the brokers' host name, or AWS's own variables."""
    match = re.search(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com", settings.kafka)
    region = settings.kafka_aws_region or (match and match[1])
    if region := region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        return region
    raise SettingsError("AWS_MSK_IAM needs JUGGLER_KAFKA_AWS_REGION, as the brokers' names give no region.")
