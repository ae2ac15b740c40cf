"""Quix Streams' consumer and producer in a hand-written loop, which passes whole batches to Juggler's ranker."""

from benchmarks.peers import create_rank_function, load_arguments
from benchmarks.peers.quix import create_application

BATCH_RECORDS = 256


def main(settings, model):
    rank_values, app = create_rank_function(settings, model), create_application(settings)
    with app.get_consumer() as consumer, app.get_producer() as producer:
        consumer.subscribe([settings.topics.searches])
        while True:
            if records := consumer.consume(BATCH_RECORDS, timeout=0.05):
                for record, value in zip(records, rank_values([record.value() for record in records]), strict=True):
                    producer.produce(settings.topics.ranked, value, record.key(), partition=record.partition())
                for record in {record.partition(): record for record in records}.values():
                    consumer.store_offsets(record)


if __name__ == "__main__":
    main(*load_arguments())
