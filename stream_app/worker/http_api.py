"""The worker's HTTP API: probes, metrics, status, the dashboard, and ranking on request."""

import logging
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from stream_app.errors import JugglerError
from stream_app.kafka.control_messages import ControlMessage, send_control_message
from stream_app.reporting.dashboard import render_dashboard
from stream_app.runtime.logging_setup import format_redacted_error
from stream_app.worker.access_control import AccessControl
from stream_app.worker.http_server import Handler, HttpError
from stream_app.worker.prometheus import render_prometheus_metrics
from stream_app.worker.rank_endpoint import RankEndpoint
from stream_app.worker.request_batcher import RequestBatcher
from stream_app.worker.worker import Worker

logger = logging.getLogger(__name__)

_PUBLIC_PATHS = ("/health", "/ready", "/metrics")
_HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Cache-Control": "no-store"}
_GET, _POST = ("GET", "HEAD"), ("POST",)


class HttpApi:
    """Every error response is a JSON object with the key `error`."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._access = worker, AccessControl(worker.settings)
        rank_handler: Handler = self._refuse_ranking
        if worker.rank_role:
            pipeline = worker.rank_role.pipeline
            batcher = RequestBatcher(pipeline, worker.rank_role.served_buffer, worker.stats)
            rank_handler = RankEndpoint(worker.settings, pipeline, batcher).handle_request
        self._routes: dict[str, tuple[tuple[str, ...], Handler]] = {
            "/": (_GET, self._get_dashboard),
            "/status": (_GET, self._get_status),
            "/health": (_GET, self._get_health),
            "/ready": (_GET, self._get_readiness),
            "/metrics": (_GET, self._get_metrics),
            "/rank": (_POST, rank_handler),
            "/retrain": (_POST, self._request_retraining),
        }
        if self._access.denies_all:
            logger.warning("JUGGLER_TOKEN is not set, so beyond loopback only %s are served.", ", ".join(_PUBLIC_PATHS))

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            path = request.path
            if path not in _PUBLIC_PATHS:
                self._access.check_request(request)
            if path not in self._routes:
                raise HttpError(404, "Not Found")
            methods, handler = self._routes[path]
            if request.method not in methods:
                raise HttpError(405, "Method Not Allowed", {"Allow": ", ".join(methods)})
            return await handler(request)
        except HttpError as error:
            return _build_json_response({"error": error.message}, error.status, error.headers)
        except web.RequestPayloadError, ConnectionError:
            return _build_json_response({"error": "The request's body could not be read."}, 400)
        except JugglerError as error:
            return _build_json_response({"error": str(error)}, 503)
        except Exception as error:
            logger.error("A request failed: %s", format_redacted_error(error))
            return _build_json_response({"error": f"The request failed with {type(error).__name__}."}, 500)

    async def _get_health(self, request: web.BaseRequest) -> web.Response:
        if not self._worker.healthy:
            raise HttpError(503, "Messages wait in Kafka, and none is being processed.")
        return _build_json_response({"healthy": True})

    async def _get_readiness(self, request: web.BaseRequest) -> web.Response:
        if self._worker.rank_role and not self._worker.rank_role.pipeline.caught_up:
            raise HttpError(503, "The catalog or the user history is still loading.")
        if not self._worker.ready:
            raise HttpError(503, "Not connected to Kafka.")
        return _build_json_response({"ready": True})

    async def _get_metrics(self, request: web.BaseRequest) -> web.Response:
        status = await self._worker.status.get_status()
        body = render_prometheus_metrics(status, self._worker.stats, include_lift=self._access.is_authorized(request))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _get_status(self, request: web.BaseRequest) -> web.Response:
        return _build_json_response(await self._worker.status.get_status())

    async def _get_dashboard(self, request: web.BaseRequest) -> web.Response:
        return web.Response(text=render_dashboard(), content_type="text/html", headers=_HEADERS)

    async def _request_retraining(self, request: web.BaseRequest) -> web.Response:
        await send_control_message(self._worker.settings, ControlMessage("retrain"))
        return _build_json_response({"retraining": "requested"}, 202)

    async def _refuse_ranking(self, request: web.BaseRequest) -> web.Response:
        raise HttpError(404, "This worker's role is learn: it does not rank.")


def _build_json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json", headers=_HEADERS | (headers or {}))
