"""Setting a client quota, which neither aiokafka nor librdkafka has a call for."""

import asyncio
import struct

_ALTER_CLIENT_QUOTAS = 49


def _pack_string(text):
    return struct.pack(">h", len(text)) + text.encode()


async def set_client_quota(settings, client_id, name, value):
    """Set the quota `name` of `client_id` over a plaintext listener, or remove it if `value` is None."""
    header = struct.pack(">hhi", _ALTER_CLIENT_QUOTAS, 0, 1) + _pack_string("tests")
    entity = struct.pack(">ii", 1, 1) + _pack_string("client-id") + _pack_string(client_id)
    operation = struct.pack(">i", 1) + _pack_string(name) + struct.pack(">d?", value or 0, value is None)
    request = header + entity + operation + struct.pack(">?", False)  # not only a validation
    host, _, port = settings.kafka.split(",")[0].rpartition(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    writer.write(len(request).to_bytes(4) + request)
    response = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
    writer.close()
    _correlation_id, _throttle_ms, _entry_count, error_code = struct.unpack_from(">iiih", response)
    assert error_code == 0, response
