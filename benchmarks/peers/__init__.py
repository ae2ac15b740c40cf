"""Juggler's peers. Each takes a model file as its argument, and finds its topics as a Juggler worker does."""

import gc
import sys

from stream_app.config.settings import Settings
from stream_app.messages.codecs import get_codec
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker


def load_arguments():
    """Return the settings and the model."""
    return Settings.load(), Model.load(sys.argv[1])


def tune_runtime():
    """Tune the garbage collector and malloc as a Juggler worker does."""
    gc.freeze()
    gc.set_threshold(50_000)
    bytes(30 << 20)


def create_rank_function(settings, model):
    """Return a function from encoded searches to encoded rankings, on Juggler's own decoder and ranker."""
    ranker, codec = Ranker(model.definition, model), get_codec(settings)
    ranker.warm_up()
    decoder, encode = SearchDecoder(model.definition, codec), codec.create_encoder(model.definition, "ranking")
    tune_runtime()

    def rank_values(values):
        batch = decoder.decode(values).batch
        return list(map(encode, ranker.build_rankings(batch, ranker.rank_batch(batch))))

    return rank_values
