"""Quix Streams, calling Juggler's decoder and ranker for each record.

It takes raw bytes, which avoids the dicts of its own JSON deserializer, and its producer batches.
"""

from quixstreams import Application

from benchmarks.peers import create_rank_function, load_arguments


def create_application(settings):
    return Application(
        settings.kafka,
        consumer_group=settings.get_group_id("rank"),
        auto_offset_reset="earliest",
        loglevel="WARNING",
        consumer_extra_config={"fetch.queue.backoff.ms": 10},
        producer_extra_config={"linger.ms": 20},
    )


def main(settings, model):
    rank_values, app = create_rank_function(settings, model), create_application(settings)
    searches = app.topic(settings.topics.searches, value_deserializer="bytes")
    ranked = app.topic(settings.topics.ranked, value_serializer="bytes")
    app.dataframe(searches).apply(lambda value: rank_values([value])[0]).to_topic(ranked)
    app.run()


if __name__ == "__main__":
    main(*load_arguments())
