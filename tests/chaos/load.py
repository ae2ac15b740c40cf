"""The input: numbered searches and their clicks, from librdkafka, at a steady rate."""

import json
import threading
import time
from contextlib import contextmanager

import confluent_kafka

PARTITION_COUNT = 4


def get_search_kind(number):
    """Most searches are plain. A few cannot be read, or are too long for a topic with a low limit."""
    return "malformed" if number % 199 == 7 else "long" if number % 1999 == 11 else "plain"


def get_item_scores(number):
    count = 400 if get_search_kind(number) == "long" else 5
    return {f"item-{i}": (number * 31 + i * 157) % 401 for i in range(count)}


def get_clicked_item(number):
    return f"item-{number % 5}" if number % 3 == 0 else None


def make_search(number, search_id=None):
    if get_search_kind(number) == "malformed":
        return b'{"search_id": %d, "items": [' % number
    items = [{"id": item, "score": score, "price": 100 + score % 7} for item, score in get_item_scores(number).items()]
    return json.dumps({"search_id": search_id or str(number), "items": items}).encode()


class LoadGenerator(threading.Thread):
    """Search `n` has the key `n` and goes to partition `n % PARTITION_COUNT`. Some searches and clicks go twice."""

    def __init__(self, settings, rate):
        super().__init__(daemon=True)
        self.sent = 0
        self.extra = {}  # key -> "ranking", "dead letter" or "nothing", for what faults send
        self.oversized_batch_count = 0
        self.errors = []
        self._topics, self._rate = settings.topics, rate
        self._config = {"bootstrap.servers": settings.kafka, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self._running, self._ended = threading.Lock(), False
        self._producer = None

    def create_producer(self, **config):
        default_config = {
            "enable.idempotence": True,
            "batch.size": 200_000,
            "message.timeout.ms": 0,
            "queue.buffering.max.messages": 0,
        }
        return confluent_kafka.Producer(self._config | (config or default_config))

    def run(self):
        while not self._ended:
            with self._running:
                if self._producer is None:
                    self._producer = self.create_producer()
                for _ in range(self._rate // 20):
                    self._send_search(self.sent)
                    self.sent += 1
                self._producer.poll(0)
            time.sleep(0.05)

    def _send_search(self, number):
        key, produce = str(number), self._producer.produce
        for _ in range(1 + (number % 50 == 0)):
            produce(self._topics.searches, make_search(number), key, number % PARTITION_COUNT, self._on_delivery)
        if item := get_clicked_item(number):
            click = json.dumps({"search_id": key, "item_id": item, "type": "click"})
            for _ in range(1 + (number % 4 == 0)):
                produce(self._topics.outcomes, click, key, on_delivery=self._on_delivery)

    def _on_delivery(self, error, _):
        if error:
            self.errors.append(error)

    @contextmanager
    def pause(self):
        """Inside, all that was sent is in Kafka. Afterwards a new producer sends, as topics may be new."""
        with self._running:
            if self._producer is not None:
                assert self._producer.flush(120) == 0
            assert not self.errors, f"the load itself failed: {self.errors[0]}"
            yield
            self._producer = None

    def stop(self):
        self._ended = True
        self.join()
