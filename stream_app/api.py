"""The Python API: `train`, `evaluate` and `Ranker`, on files, messages, and pandas, Polars or Arrow tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from os import PathLike
from typing import Any, Self

import numpy as np
lazy import narwhals as nw
lazy import pyarrow as pa

from stream_app.batch import SearchLog
from stream_app.config.definition import Definition
from stream_app.config.definition_loader import load_definition
from stream_app.messages.rankings import Ranking
from stream_app.ranking import ranker as engine
from stream_app.ranking.model import Model
from stream_app.ranking.pipeline import to_dict
lazy from stream_app.datasets.catalog_reader import load_catalog
lazy from stream_app.datasets.log_reader import get_max_training_items, iter_log_chunks, read_log
lazy from stream_app.datasets.tables import is_data_frame
lazy from stream_app.reporting.evaluation_report import EvaluationReport
lazy from stream_app.reporting.policy_comparison import compare_policies, select_trade_off_metric
lazy from stream_app.training.pipeline import train_model

type FilePath = str | PathLike[str]


def train(
    definition: FilePath,
    log: Any,
    *,
    catalog: Any = None,
    outcomes: Mapping[str, Any] | None = None,
    policy: str | None = None,
    method: str | None = None,
    out: FilePath | None = None,
    seed: int = 0,
) -> Model:
    """Train as `juggler train` does, and write the model to `out` if that is given. Raises JugglerError.

    `definition` is a path or a preset's name. `log` is a path or a table, several of them, or search and outcome
    messages as dicts. `catalog` is a path, a table or catalog messages. `outcomes` has a path or table for each
    outcome type that `log` lacks. The model's `verdict` is the gate's result on searches that it had not seen.
    """
    declared = load_definition(definition)
    loaded = declared.with_options(policy=policy, method=method)
    searches = _read_training_log(loaded, log, catalog, outcomes)
    model = train_model(loaded, searches, default_policy=declared.policy, refit=True, seed=int(seed))
    if out is not None:
        model.save(out)
    return model


def evaluate(
    definition: FilePath,
    log: Any,
    *,
    catalog: Any = None,
    outcomes: Mapping[str, Any] | None = None,
    policies: str | Sequence[str] = (),
    trade_off: str | None = None,
    out: FilePath | None = None,
    seed: int = 0,
) -> EvaluationReport:
    """Compare `policies`, by default all, as `juggler evaluate` does. Raises JugglerError.

    The report's tables are of the same library as `log`, or else Arrow. `out` is a path for the HTML report, whose
    curve plots NDCG against the metric `trade_off`. The other parameters are those of `train`.
    """
    loaded, names = load_definition(definition), [policies] if isinstance(policies, str) else list(policies)
    for name in names:
        loaded.with_options(policy=name)  # refuses an unknown policy before the log is read
    trade_off, (first, sources) = select_trade_off_metric(loaded, trade_off), _peek_first_source(log)
    searches = _read_training_log(loaded, sources, catalog, outcomes)
    comparison = compare_policies(loaded, searches, policies=names, trade_off=trade_off, seed=int(seed))
    report = EvaluationReport(loaded, comparison, _get_table_converter(first))
    if out is not None:
        report.save(out)
    return report


class Ranker(engine.Ranker):
    """The ranker, with files and tables as inputs too."""

    @classmethod
    def load(cls, source: FilePath | Model, *models: FilePath | Model, catalog: Any = None) -> Self:
        """Return a ranker for `source`: a model, its file or, for default weights, a definition or a preset.

        `models` serve the other policies of that definition. `catalog` is a path, a table or catalog messages.
        Raises JugglerError.
        """
        ranker = super().load(source, *models)
        if catalog is not None:
            ranker.pipeline.catalog = load_catalog(ranker.definition, catalog)
        return ranker

    def rank(self, searches: Any, *, explain: bool = False) -> Any:
        """Return the rankings of `searches`. `explain` adds why each item has its position. Raises JugglerError.

        One dict gives one ranking, and several dicts or a log's paths give a list. A table with one row per item
        gives a table of the same library, with one row per item in ranked order.
        """
        if isinstance(searches, Mapping):
            return super().rank(searches, explain=explain)
        first, sources = _peek_first_source(searches)
        if first is None or isinstance(first, Mapping) or not _is_path_or_table(first):
            return super().rank(sources, explain=explain)
        chunks = iter_log_chunks(self.definition, sources, outcomes=False, catalog=self.pipeline.catalog)
        chunk_rankings = (self.pipeline.rank_filled(chunk.batch, explain) for chunk in chunks)
        if not is_data_frame(first):
            return [ranking if explain else to_dict(ranking) for ranking in chain.from_iterable(chunk_rankings)]
        if sources is first and hasattr(first, "__len__") and not len(first):  # the log reader refuses an empty log
            chunk_rankings = (rankings for rankings in [list[Any]()])
        table = pa.concat_tables([_build_ranking_table(rankings, explain) for rankings in chunk_rankings])
        return _get_table_converter(first)(_restore_integer_ids(self.definition, table, first))


def _read_training_log(definition: Definition, log: Any, catalog: Any, outcomes: Mapping[str, Any] | None) -> SearchLog:
    max_items = get_max_training_items(definition)
    return read_log(definition, log, catalog=catalog, outcome_tables=outcomes or {}, max_items=max_items)


def _is_path_or_table(source: Any) -> bool:
    return isinstance(source, str | PathLike) or is_data_frame(source)


def _peek_first_source(sources: Any) -> tuple[Any, Any]:
    """Return the first path, table or message of `sources`, or None, and an unconsumed equivalent of `sources`."""
    if isinstance(sources, list | tuple):
        return sources[0] if sources else None, sources
    if _is_path_or_table(sources):
        return sources, sources
    iterator = iter(sources)
    first = list(islice(iterator, 1))
    return first[0] if first else None, chain(first, iterator)


def _get_table_converter(template: Any) -> Callable[[pa.Table], Any]:
    """Return a function from an Arrow table to the library of `template`; the identity if that is no data frame."""
    frame = nw.from_native(template, pass_through=True)
    if not (isinstance(frame, nw.DataFrame) or (isinstance(frame, nw.LazyFrame) and frame.implementation.is_polars())):
        return lambda table: table
    backend: Any = frame.implementation
    return lambda table: nw.from_arrow(table, backend=backend).to_native()


def _build_ranking_table(rankings: Sequence[Any], explain: bool) -> pa.Table:
    def get_column(key: str) -> list[Any]:
        return [getattr(ranking, key) if isinstance(ranking, Ranking) else ranking[key] for ranking in rankings]

    def flatten_column(values: Iterable[Iterable[Any]], arrow_type: str) -> pa.Array:
        return pa.array(list(chain.from_iterable(values)), arrow_type)

    sizes = np.array(list(map(len, get_column("items"))), np.int64)
    searches = np.repeat(np.arange(len(rankings)), sizes)
    search_columns = {key: pa.array(get_column(key), "string") for key in ("search_id", "arm", "policy", "model")}
    columns = {
        "search_id": search_columns.pop("search_id").take(searches),
        "item_id": flatten_column(get_column("items"), "string"),
        "position": np.arange(1, len(searches) + 1) - (np.cumsum(sizes) - sizes)[searches],
        "score": flatten_column(get_column("scores"), "double"),
    }
    columns |= {key: column.take(searches) for key, column in search_columns.items()}
    if explain:
        explanations = list(chain.from_iterable(get_column("explanations")))
        columns["default_position"] = pa.array([entry["default_position"] for entry in explanations], "int64")
        columns["explanation"] = pa.array([entry["text"] for entry in explanations], "string")
    return pa.table(columns)


def _restore_integer_ids(definition: Definition, table: pa.Table, source: Any) -> pa.Table:
    """Give an id column of `table` the integer type that it has in `source`, so that the two can be joined."""
    source_frame, frame = nw.from_native(source, pass_through=True), nw.from_native(table)
    schema = source_frame.collect_schema() if isinstance(source_frame, nw.DataFrame | nw.LazyFrame) else {}
    for name in ("search_id", "item_id"):
        dtype = schema.get(definition.columns.get(name, name))
        if dtype is not None and dtype.is_integer():
            frame = frame.with_columns(nw.col(name).cast(dtype))
    return frame.to_native()
