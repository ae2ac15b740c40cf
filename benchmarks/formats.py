"""The CPU cost of each message format: `python -m benchmarks.formats`.

It measures decoding a search into columns and encoding its ranking, with the schemas cached. Each figure is the lowest
of several interleaved rounds.
"""

import time
from collections import defaultdict

from stream_app.config.settings import FORMATS, Settings
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.codecs import get_codec
from stream_app.messages.message_builder import build_search_messages
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.ranking.ranker import Ranker
from tests.support.http_servers import SchemaRegistryServer

SEARCH_COUNT = 200
ROUND_COUNT = 15


def main():
    marketplace = Marketplace(0, items=30)
    definition, batch = marketplace.definition, marketplace.generate_log(SEARCH_COUNT).batch
    searches = list(build_search_messages(definition, batch))
    ranker = Ranker(definition)
    rankings = ranker.build_rankings(batch, ranker.rank_batch(batch))
    cases, microseconds = {}, defaultdict(list)
    with SchemaRegistryServer() as registry:
        for name in FORMATS:
            codec = get_codec(Settings(format=name, schema_registry=None if name == "json" else registry.url))
            values = list(map(codec.create_encoder(definition, "search", "searches"), searches))
            cases[name] = (
                values,
                SearchDecoder(definition, codec),
                codec.create_encoder(definition, "ranking", "ranked"),
            )
        for _ in range(ROUND_COUNT):
            for name, (values, decoder, encode) in cases.items():
                start = time.process_time()
                assert not decoder.decode(values).rejected
                decoded = time.process_time()
                list(map(encode, rankings))
                microseconds[name, "decode"].append((decoded - start) * 1e6 / SEARCH_COUNT)
                microseconds[name, "encode"].append((time.process_time() - decoded) * 1e6 / SEARCH_COUNT)
    print("| Format | Bytes in a search | Decode it, µs | Encode its ranking, µs |\n|---|---|---|---|")
    for name, (values, *_) in cases.items():
        decode_cost, encode_cost = (min(microseconds[name, step]) for step in ("decode", "encode"))
        print(f"| `{name}` | {sum(map(len, values)) // SEARCH_COUNT:,} | {decode_cost:.0f} | {encode_cost:.0f} |")


if __name__ == "__main__":
    main()
