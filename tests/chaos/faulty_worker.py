"""`juggler`, with a ranker that raises on marked searches and, on request, an ack that comes too early."""

import asyncio
import os

from stream_app.cli import main
from stream_app.ranking.ranker import Ranker
from stream_app.serving.rank_agent import RankAgent

POISON = "poison"


def raise_on_poison(rank_batch):
    def patched(self, batch, arms=None):
        for search_id in batch.search_ids:
            if search_id.startswith(POISON):
                raise RuntimeError(f"cannot rank {search_id}")
        return rank_batch(self, batch, arms)

    return patched


def ack_before_delivery(handle):
    lock, deliveries = asyncio.Lock(), []

    async def deliver_in_order(delivery):
        async with lock:
            await delivery()

    async def patched(self, fetch):
        if delivery := await handle(self, fetch):
            deliveries.append(asyncio.create_task(deliver_in_order(delivery)))

    return patched


if __name__ == "__main__":
    Ranker.rank_batch = raise_on_poison(Ranker.rank_batch)
    if os.environ.get("JUGGLER_ACK_EARLY") == "True":
        RankAgent._handle = ack_before_delivery(RankAgent._handle)
    main()
