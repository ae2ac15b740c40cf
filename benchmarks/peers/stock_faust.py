"""An unmodified Faust agent, calling Juggler's decoder and ranker for each record."""

import faust
import uvloop

from benchmarks.peers import create_rank_function, load_arguments


async def main(settings, model):
    rank_values = create_rank_function(settings, model)
    app = faust.App(
        settings.get_group_id("rank"),
        broker=f"kafka://{settings.kafka}",
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        datadir=settings.state_dir / settings.prefix,
    )
    ranked = app.topic(settings.topics.ranked)

    @app.agent(app.topic(settings.topics.searches), name="rank")
    async def rank_searches(searches):
        async for key, value in searches.items():
            await ranked.send(key=key, value=rank_values([value])[0])

    await app.start()
    await app.wait_until_stopped()


if __name__ == "__main__":
    uvloop.run(main(*load_arguments()))
