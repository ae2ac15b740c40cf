"""Fill numba's cache with the kernels of ranking and training. The image's build runs this."""

from msgspec.structs import replace

from stream_app.config.definition import METHODS, FieldSelection, Rules
from stream_app.enrichment.catalog import Catalog
from stream_app.enrichment.history import fill_history_features
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.ranking.ranker import Ranker
from stream_app.training.pipeline import train_model

marketplace = Marketplace()
log = marketplace.generate_log(300)
for method in METHODS:
    definition = marketplace.definition.with_options(method=method)
    Ranker(definition, train_model(definition, log)).warm_up()

# These kernels are compiled only for a definition that uses them.
fields = FieldSelection(fields=("market",))
definition = replace(marketplace.definition, rules=Rules(max_move=5), catalog=fields, history=fields)
Ranker(definition).warm_up()
Catalog(definition).warm_up()
fill_history_features(definition, log)
