"""The I/O-only baseline: bare aiokafka consumes, msgspec decodes every field, and the ids are produced unranked."""

import msgspec
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from benchmarks.peers import load_arguments, tune_runtime

FIELD_TYPES = {"number": float | None, "category": str | None, "date": str | None}


class Ranking(msgspec.Struct, gc=False):
    search_id: str
    items: list[str]


def build_search_type(definition):
    def build_struct(fields, **other_types):
        types = {name: FIELD_TYPES[kind] for name, kind in fields.items()} | other_types
        return msgspec.defstruct("Part", list(types.items()), gc=False)

    context, item = build_struct(definition.context), build_struct(definition.items, id=str)
    return build_struct({}, search_id=str, timestamp=str, user_id=str, context=context, items=list[item])


async def main(settings, model):
    codec, topics = getattr(msgspec, settings.format), settings.topics
    decode, encode = codec.Decoder(build_search_type(model.definition)).decode, codec.Encoder().encode
    consumer = AIOKafkaConsumer(
        topics.searches,
        bootstrap_servers=settings.kafka,
        group_id=settings.get_group_id("rank"),
        auto_offset_reset="earliest",
        max_partition_fetch_bytes=2**21,
        fetch_max_wait_ms=50,
    )
    producer = AIOKafkaProducer(bootstrap_servers=settings.kafka, enable_idempotence=True, max_batch_size=2**21)
    tune_runtime()
    async with consumer, producer:
        while True:
            for source, records in (await consumer.getmany(timeout_ms=1000)).items():
                batch = producer.create_batch()
                for record in records:
                    search = decode(record.value)
                    ranking = Ranking(search.search_id, [item.id for item in search.items])
                    assert batch.append(key=record.key, value=encode(ranking), timestamp=None)
                await producer.send_batch(batch, topics.ranked, partition=source.partition)


if __name__ == "__main__":
    uvloop.run(main(*load_arguments()))
