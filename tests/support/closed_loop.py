"""Simulated users on real Kafka, who react to the rankings that workers serve."""

import json
import time
from contextlib import closing

import confluent_kafka
import numpy as np

from stream_app.messages.message_builder import build_search_messages
from tests.support.journals import extract_outcomes
from tests.support.services import wait_until


class ClosedLoop:
    """Sends the searches of `simulator`, and the outcomes of their rankings. Open it once the topics exist."""

    def __init__(self, settings, simulator):
        self._topics, self._simulator = settings.topics, simulator
        self._producer = confluent_kafka.Producer({"bootstrap.servers": settings.kafka, "linger.ms": 10})
        options = {"group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        self._consumer = confluent_kafka.Consumer({"bootstrap.servers": settings.kafka, **options})
        topic = self._topics.ranked
        partitions = self._consumer.list_topics(topic, timeout=30).topics[topic].partitions
        self._consumer.assign(
            [confluent_kafka.TopicPartition(topic, number, confluent_kafka.OFFSET_BEGINNING) for number in partitions]
        )

    @classmethod
    def open(cls, settings, simulator):
        return closing(cls(settings, simulator))

    def close(self):
        self._consumer.close()

    def serve_searches(self, search_count):
        """Return `search_count` new searches, their rankings in the same order, and the served order of their items."""
        searches, definition = self._simulator.generate_searches(search_count), self._simulator.definition
        batch = searches.batch
        self._produce_messages(self._topics.searches, build_search_messages(definition, batch))
        rankings_by_id, deadline = dict.fromkeys(batch.search_ids), time.monotonic() + 120
        while not all(rankings_by_id.values()):
            assert time.monotonic() < deadline, "not every search was ranked"
            for ranking in (
                json.loads(message.value())
                for message in self._consumer.consume(search_count, 0.05)
                if not message.error()
            ):
                if ranking["search_id"] in rankings_by_id:
                    rankings_by_id[ranking["search_id"]] = ranking
        rankings, order = list(rankings_by_id.values()), []
        for ranking, start, stop in zip(rankings, batch.offsets.tolist(), batch.offsets[1:].tolist(), strict=False):
            indices = {item_id: index for index, item_id in enumerate(batch.item_ids[start:stop], start)}
            order += [indices[item_id] for item_id in ranking["items"]]
        outcomes = extract_outcomes(self._simulator.simulate_outcomes(searches, np.array(order)), definition)
        messages = ({"search_id": event.search_id, "item_id": event.item_id, "type": event.type} for event in outcomes)
        self._produce_messages(self._topics.outcomes, messages)
        return searches, rankings, np.array(order)

    def _produce_messages(self, topic, messages):
        for message in messages:
            self._producer.produce(topic, json.dumps(message).encode(), message["search_id"].encode())
        assert self._producer.flush(30) == 0


def wait_until_finalized(journal, search_count, timeout=120):
    """Wait until `journal` has finalized `search_count` searches in all, and has read the outcomes sent so far."""
    now = time.time()
    wait_until(lambda: journal.get_state().searches >= search_count and journal.get_watermark() > now, timeout)
