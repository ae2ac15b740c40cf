"""The log of a long-running process: Juggler's own messages, and the libraries' errors at a limited rate."""

import logging
import traceback

REPEAT_INTERVAL_SECONDS = 60


class _RateLimitFilter(logging.Filter):
    """During an outage a client logs the same failure ten times a second."""

    def __init__(self) -> None:
        self._last_logged_at: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.ERROR and record.name.startswith("stream_app"):
            return True
        source = record.pathname, record.lineno
        if record.created < self._last_logged_at.get(source, 0) + REPEAT_INTERVAL_SECONDS:
            return False
        self._last_logged_at[source] = record.created
        return True


def set_up_logging() -> None:
    """Log to standard error. An error repeats at most once a minute."""
    handler = logging.StreamHandler()
    handler.addFilter(_RateLimitFilter())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler], force=True)
    logging.getLogger("stream_app").setLevel(logging.INFO)
    # It logs each step of an ordinary rebalance as an error. GroupConsumer reports the real ones.
    logging.getLogger("aiokafka.consumer.group_coordinator").setLevel(logging.CRITICAL)
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # it quotes malformed requests, tokens included


def format_redacted_error(error: BaseException) -> str:
    """Return the error's type and traceback. Its message is left out, since it may quote a search."""
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
