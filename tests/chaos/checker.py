"""Compares the input with the output. It reads Kafka with librdkafka, and ranks by itself."""

import json
import time
from collections import Counter, defaultdict

from stream_app.storage.journal import Journal
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.redis_store import RedisStore
from tests.chaos.load import PARTITION_COUNT, get_clicked_item, get_item_scores, get_search_kind, make_search
from tests.support.services import iter_messages, wait_until


def check_responses(settings, load):
    """Count the errors in the rankings and the dead letters. Also returns the number of duplicates."""
    faults, response_counts = Counter(), Counter()
    extra = defaultdict(lambda: "nothing")
    unreadable_count = 0
    newest = [-1] * PARTITION_COUNT
    for message in iter_messages(settings, settings.topics.ranked):
        key, ranking = message.key().decode(), json.loads(message.value())
        if not key.isdecimal():
            extra[key] = "ranking"
            continue
        number = int(key)
        scores = get_item_scores(number)
        faults["wrong ranking"] += (ranking["search_id"], ranking["items"]) != (
            key,
            sorted(scores, key=scores.get, reverse=True),
        )
        if not response_counts[number]:
            faults["out of order"] += (
                number < newest[number % PARTITION_COUNT] or message.partition() != number % PARTITION_COUNT
            )
            newest[number % PARTITION_COUNT] = number
        response_counts[number] += 1
    for message in iter_messages(settings, settings.topics.dead_letters):
        key, reason = (message.key() or b"").decode(), dict(message.headers())["reason"]
        if b"when decompressed" in reason:
            unreadable_count += 1
            continue
        if not key.isdecimal():
            extra[key] = "dead letter"
            continue
        number = int(key)
        is_expected = get_search_kind(number) == "malformed" or (
            get_search_kind(number) == "long" and b"refused" in reason
        )
        faults["wrong dead letter"] += not is_expected or message.value() != make_search(number)
        response_counts[number] += 1
    faults["oversized batch without a dead letter"] = load.oversized_batch_count - unreadable_count
    faults["lost"] = sum(not response_counts[number] for number in range(load.sent))
    faults["wrong response to an extra search"] = sum(extra[key] != expected for key, expected in load.extra.items())
    resent_count = len(range(0, load.sent, 50))
    return +faults, max(0, response_counts.total() - load.sent - resent_count)


def check_journal(settings, definition, since):
    """Count the errors in the journal, which must have all that was served from search `since` on.

    Also returns how many searches it has. Every topic must be read to its end, and the load paused.
    """
    journal = Journal(RedisStore(settings))
    keys = (message.key().decode() for message in iter_messages(settings, settings.topics.served))
    served = {key for key in keys if key.isdecimal() and int(key) >= since}
    now = time.time()
    wait_until(lambda: journal.is_finalized(now + settings.outcome_wait), 180)
    log = read_sample(journal, definition).log
    clicks = defaultdict(list)
    clicked = log.outcomes[0]
    for index, item in zip(log.batch.get_search_indices()[clicked], log.batch.item_ids[clicked], strict=True):
        clicks[log.batch.search_ids[index]].append(item)
    stored = set(log.batch.search_ids)
    faults = Counter()
    faults["not in the journal"] = len(served - stored)
    if served - stored:
        print("Not in the journal:", sorted(map(int, served - stored))[:50])
    faults["twice in the journal"] = len(log) - len(stored)
    faults["wrong outcomes"] = sum(
        clicks[key] != [*filter(None, [get_clicked_item(int(key))])] for key in served & stored
    )
    faults["outcomes miscounted"] = abs(journal.get_state().outcomes["joined"] - int(clicked.sum()))
    return +faults, len(served & stored)
