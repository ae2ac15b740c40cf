"""The CPU time of a rank worker's stages, and of `Ranker.rank`, without Kafka: `python -m benchmarks.stages`."""

import gc
import time
from collections import defaultdict
from itertools import batched

import msgspec
import numpy as np

from benchmarks.harness import Workload, describe_machine
from benchmarks.peers.io_baseline import build_search_type
from stream_app.enrichment.catalog import Catalog
from stream_app.messages.catalog_decoder import CatalogDecoder
from stream_app.messages.codecs import get_codec
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.ranking.ranker import Ranker

BATCH_ITEMS = 4000  # about the megabyte that a worker ranks at once
MAX_SEARCHES = 2000
WORKLOADS = [
    Workload(item_count, top_k, features=features)
    for item_count, top_k in ((30, 10), (100, 30))
    for features in ((), ("rules",), ("catalog",))
]


def measure_call(function, *arguments):
    """Return the result of `function`, and its CPU time in µs."""
    start = time.process_time()
    return function(*arguments), (time.process_time() - start) * 1e6


def format_medians(timings):
    return ", ".join(f"{name} {np.median(values):.1f}" for name, values in timings.items()) + " µs per search"


def measure_stages(workload, batch_size):
    """Return each stage's median CPU time per search, over batches of `batch_size`."""
    definition, timings = workload.definition, defaultdict(list)
    ranker, decoder, catalog = Ranker(definition, workload.get_model()), SearchDecoder(definition), Catalog(definition)
    if catalog.fields:
        catalog.apply_update(CatalogDecoder(definition).decode(workload.get_encoded_catalog()).update)
    encode = get_codec("json").create_encoder(definition, "ranking")
    parse = msgspec.json.Decoder(build_search_type(definition)).decode
    ranker.warm_up()
    gc.freeze()

    def encode_rankings(batch, ranked):
        return list(map(encode, ranker.build_rankings(batch, ranked)))

    for values in batched(workload.get_encoded_searches()[:MAX_SEARCHES], batch_size, strict=False):
        durations = {}
        decoded, durations["decode"] = measure_call(decoder.decode, values)
        if catalog.fields:
            _, durations["catalog"] = measure_call(catalog.fill_batch, decoded.batch)
        ranked, durations["rank"] = measure_call(ranker.rank_batch, decoded.batch)
        _, durations["encode"] = measure_call(encode_rankings, decoded.batch, ranked)
        if not catalog.fields:
            _, durations["(msgspec alone)"] = measure_call(list, map(parse, values))
        for name, duration in durations.items():
            timings[name].append(duration / len(values))
    return format_medians(timings)


def measure_python_api(workload):
    """Return the median CPU time per search of `Ranker.rank`, on lists of dicts and on one dict at a time."""
    ranker, timings = Ranker(workload.definition, workload.get_model()), defaultdict(list)
    for searches in batched(map(msgspec.json.decode, workload.get_encoded_searches()[:MAX_SEARCHES]), 100, strict=True):
        timings["in a list"].append(measure_call(ranker.rank, searches)[1] / len(searches))
        timings["alone"].append(measure_call(list, map(ranker.rank, searches))[1] / len(searches))
    return format_medians(timings)


if __name__ == "__main__":
    print(describe_machine())
    for workload in WORKLOADS:
        for batch_size in (BATCH_ITEMS // workload.item_count, *([] if workload.features else [1])):
            print(f"{workload}, batches of {batch_size}: {measure_stages(workload, batch_size)}", flush=True)
        if not workload.features:
            print(f"{workload}, Ranker.rank: {measure_python_api(workload)}", flush=True)
