"""Creating topics, and writing records that ordinary clients cannot."""

import asyncio

from aiokafka.admin import NewTopic
from aiokafka.record.util import calc_crc32c

from stream_app.kafka import aiokafka_compat, clients

_CRC_START, _CRC_STOP = 17, 21  # in a batch's header; the checksum covers everything after it


async def create_topic(settings, name, partitions=1, **config):
    """Keyword arguments are topic configs, with underscores for dots."""
    async with clients.open_admin_client(settings) as admin_client:
        config = {key.replace("_", "."): str(value) for key, value in config.items()}
        await admin_client.create_topics([NewTopic(name, partitions, 1, topic_configs=config)])
        while name not in await admin_client.list_topics():
            await asyncio.sleep(0.02)


async def produce_with_invalid_header_name(settings, topic, records, partition=0):
    """Write one batch of `records`, which are (key, value). Each but the first has a header name that is not UTF-8."""
    async with clients.open_producer(settings) as producer:
        batch = aiokafka_compat.create_batch(producer, 2**20)
        for index, (key, value) in enumerate(records):
            headers = [("trace", b"t"), ("bad##name", b"v")] if index else []
            batch.append(key=key, value=value, timestamp=None, headers=headers)
        build = batch._build

        def build_with_invalid_name():
            data = bytearray(build()).replace(b"bad##name", b"bad\xff\xfename")
            data[_CRC_START:_CRC_STOP] = calc_crc32c(bytes(data[_CRC_STOP:])).to_bytes(4)
            return bytes(data)

        batch._build = build_with_invalid_name
        await (await producer.send_batch(batch, topic, partition=partition))
