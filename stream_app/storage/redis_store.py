"""The connection to Redis: one server, a cluster, or a primary that Sentinels monitor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.exceptions import NoPermissionError, RedisClusterException
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel

from stream_app.config.settings import Settings, split_redis_url
from stream_app.errors import JugglerError
from stream_app.runtime.subprocesses import inherited_state

_TIMEOUT_SECONDS = 3.0
_DEFAULT_PORT, _DEFAULT_SENTINEL_PORT = 6379, 26379
_CLIENT_ERRORS = (redis.RedisError, RedisClusterException)
_CLIENT_OPTIONS: dict[str, Any] = {
    "socket_timeout": _TIMEOUT_SECONDS,
    "socket_connect_timeout": _TIMEOUT_SECONDS,
    "protocol": 2,
    "retry": Retry(NoBackoff(), 0),
}


class RedisUnavailableError(JugglerError):
    """Redis is unreachable, is full or refuses the command. The command may or may not have taken effect."""


class RedisMemoryInfo(NamedTuple):
    max_bytes: int  # 0 for no limit
    used_bytes: int
    policy: str  # `maxmemory-policy`, such as `noeviction`
    evicted_keys: int  # since the server started


@dataclass
class _Connection:
    client: Any
    scripts: dict[str, Any] = field(default_factory=dict)  # by source
    has_failed: bool = False


_connections: dict[tuple[str | None, ...], _Connection] = {}  # one pool for each Redis serves the whole process


class RedisStore:
    """A blocking, thread-safe client that connects at its first use and again after a failure.

    It never resends a command that may have run. Every failure is a RedisUnavailableError that holds no secret.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._connection_key = settings.redis, settings.redis_sentinel, settings.redis_sentinel_password
        self._nodes_key = f"nodes of {settings.redis_address}"

    def build_key(self, part: str, name: str) -> str:
        """Return the key `name` of `part`. All keys of one part share a cluster slot, so one script may use them."""
        return f"{self.settings.prefix}:{{{part}}}:{name}"

    @contextmanager
    def open_client(self) -> Iterator[Any]:
        """Yield the redis-py client. Its errors in the block become RedisUnavailableError."""
        with self._open_connection() as connection:
            yield connection.client

    def run_script(self, source: str, keys: str | Sequence[str], *args: object) -> Any:
        """Run the Lua `source` atomically on the node that holds `keys`, which share a slot."""
        with self._open_connection() as connection:
            if source not in connection.scripts:
                connection.scripts[source] = connection.client.register_script(source)
            return connection.scripts[source]([keys] if isinstance(keys, str) else keys, args)

    def get_memory_info(self, key: str) -> RedisMemoryInfo | None:
        """Return the memory figures of the node that holds `key`, or None if it does not allow INFO."""
        with self.open_client() as client:
            if isinstance(client, redis.RedisCluster):
                client = client.get_redis_connection(client.get_node_from_key(key))  # type: ignore[no-untyped-call]
            try:
                info = client.info()
            except redis.ResponseError:
                return None
        policy = info.get("maxmemory_policy", "noeviction")
        return RedisMemoryInfo(info.get("maxmemory", 0), info["used_memory"], policy, info.get("evicted_keys", 0))

    @contextmanager
    def _open_connection(self) -> Iterator[_Connection]:
        connection = _connections.get(self._connection_key)
        try:
            if connection is None or connection.has_failed:
                connection = _connections[self._connection_key] = self._reconnect(connection)
            yield connection
        except _CLIENT_ERRORS as error:
            if connection:
                connection.has_failed = True
            raise RedisUnavailableError(self._describe_error(error)) from None
        except AttributeError as error:  # how redis-py fails on a redirect to a node that has no slot yet
            if error.obj is not None or not connection or not isinstance(connection.client, redis.RedisCluster):
                raise
            connection.has_failed = True
            message = f"Redis at {self.settings.redis_address} is migrating a slot to a new node."
            raise RedisUnavailableError(message) from error

    def _reconnect(self, previous: _Connection | None) -> _Connection:
        try:
            self._remember_cluster_nodes(previous and previous.client)
            client = self._create_client()
        except TypeError, ValueError:
            raise RedisUnavailableError("JUGGLER_REDIS has an unknown or wrong option.") from None
        self._remember_cluster_nodes(client)
        return _Connection(client)

    def _remember_cluster_nodes(self, client: Any) -> None:
        """So that this process, and those that it starts, can connect while the nodes in the URL are down."""
        if isinstance(client, redis.RedisCluster):
            nodes = client.get_nodes()  # type: ignore[no-untyped-call]
            inherited_state[self._nodes_key] = [(node.host, node.port) for node in nodes]

    def _create_client(self) -> Any:
        urls = split_redis_url(self.settings.redis)
        if self.settings.redis_sentinel:
            return self._create_sentinel_client(urls, self.settings.redis_sentinel)
        for url in urls:
            server: Any = redis.Redis.from_url(url, **_CLIENT_OPTIONS)
            try:
                server.execute_command("CLUSTER SLOTS")  # unlike INFO, it is not in the ACL category @dangerous
                break
            except redis.ResponseError:
                if len(urls) > 1:
                    raise RedisUnavailableError(
                        f"JUGGLER_REDIS names {len(urls)} hosts, which are not a cluster. Name one server, or set "
                        "JUGGLER_REDIS_SENTINEL to the primary's name if they are Sentinels."
                    ) from None
                return server
            except redis.ConnectionError, redis.TimeoutError:
                if url is urls[-1] and self._nodes_key not in inherited_state:
                    raise
        server.close()
        addresses = [_get_address(other, _DEFAULT_PORT) for other in urls] + inherited_state.get(self._nodes_key, [])
        nodes = [ClusterNode(*address) for address in dict.fromkeys(addresses)]  # type: ignore[no-untyped-call]
        return redis.RedisCluster.from_url(url, startup_nodes=nodes, require_full_coverage=False, **_CLIENT_OPTIONS)

    def _create_sentinel_client(self, urls: list[str], primary_name: str) -> Any:
        """The URL's credentials and database are the primary's. Its TLS options apply to the Sentinels too."""
        options = _CLIENT_OPTIONS | parse_url(urls[0])  # type: ignore[no-untyped-call]
        options["ssl"] = bool(options.pop("connection_class", None))
        for name in ("host", "port"):
            options.pop(name, None)
        sentinel_options = {name: value for name, value in options.items() if name not in ("username", "db")}
        sentinel_options["password"] = self.settings.redis_sentinel_password
        addresses = [_get_address(url, _DEFAULT_SENTINEL_PORT) for url in urls]
        client = Sentinel(addresses, sentinel_kwargs=sentinel_options, **options).master_for(primary_name)
        client.ping()  # an unknown option raises only when a connection is made
        return client

    def _describe_error(self, error: Exception) -> str:
        server = f"Redis at {self.settings.redis_address}"
        if isinstance(error, redis.AuthenticationError):
            return f"{server} refused the login. Check the user and password in JUGGLER_REDIS."
        if isinstance(error, redis.OutOfMemoryError):
            return f"{server} is full. Raise its maxmemory, or lower JUGGLER_JOURNAL_BYTES."
        if isinstance(error, MasterNotFoundError):
            return (
                f"No Sentinel at {self.settings.redis_address} knows a working primary named "
                f"{self.settings.redis_sentinel!r}. Check JUGGLER_REDIS_SENTINEL and JUGGLER_REDIS_SENTINEL_PASSWORD."
            )
        cause = str(error).rstrip(".")
        if password := unquote(urlsplit(split_redis_url(self.settings.redis)[0]).password or ""):
            cause = cause.replace(password, "***")
        if isinstance(error, NoPermissionError):
            return f"{server} refused a command: {cause}. `juggler check` lists what the user lacks."
        if isinstance(error, redis.ResponseError):
            return f"{server} refused a command: {cause}."
        return f"Cannot reach {server}: {cause}. Check JUGGLER_REDIS; TLS needs rediss://."


def _get_address(url: str, default_port: int) -> tuple[str, int]:
    components = urlsplit(url)
    return components.hostname or "localhost", components.port or default_port
