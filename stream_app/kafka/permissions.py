"""Tests of a client's access rights that change nothing.

A broker authorizes a request before it looks at the partition or the member. So a request for a partition or member
that cannot exist fails either way, and its error code tells whether access was granted.
"""

from typing import Any, Literal

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from stream_app.kafka import aiokafka_compat

type TopicOperation = Literal["describe", "read", "write"]

_ABSENT_PARTITION = 2**31 - 1
_TIMEOUT_MS = 5000


async def can_access_topic(admin_client: AIOKafkaAdminClient, topic: str, operation: TopicOperation) -> bool:
    """Return whether the client may do `operation` on `topic`, which need not exist."""
    match operation:
        case "describe":
            response = await _send_request(admin_client, MetadataRequest([topic], allow_auto_topic_creation=False))
            return bool(response.topics[0][0] != errors.TopicAuthorizationFailedError.errno)
        case "read":
            request = FetchRequest(0, 0, 1, 0, [(topic, [(_ABSENT_PARTITION, 0, 1)])])
        case "write":
            builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1024)
            builder.append(0, None, b"", b"", [])
            request = ProduceRequest(None, 1, _TIMEOUT_MS, [(topic, [(_ABSENT_PARTITION, bytes(builder.build()))])])
    [(_, [(_, error_code, *_)])] = (await _send_request(admin_client, request)).topics
    return bool(error_code != errors.TopicAuthorizationFailedError.errno)


async def can_join_group(admin_client: AIOKafkaAdminClient, group_id: str) -> bool:
    """Return whether the client may consume as a member of `group_id`."""
    response = await _send_request(admin_client, HeartbeatRequest(group_id, -1, "juggler-check"))
    return bool(response.error_code != errors.GroupAuthorizationFailedError.errno)


async def _send_request(admin_client: AIOKafkaAdminClient, request: Any) -> Any:
    network_client = aiokafka_compat.get_network_client(admin_client)
    return await network_client.send(network_client.get_random_node(), request)
