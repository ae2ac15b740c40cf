"""Writing an inferred schema as a commented definition."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tomlkit
from tomlkit.items import Table

from stream_app.config.definition import LOG_COLUMNS, MAX_TOP_K, OUTCOME_PATHS, SEARCH_PATHS
from stream_app.datasets.column_mapping import normalize_header
from stream_app.datasets.inference import name_patterns as names
from stream_app.datasets.inference.sampling import Column
from stream_app.datasets.inference.schema_inference import InferredSchema

_ROLE_DESCRIPTIONS = {
    "search_id": "the search's id",
    "item_id": "the item's id",
    "position": "the position in which the item was shown",
    "arrival": "the order in which the items came from your engine",
    "timestamp": "the time of the search",
    "user_id": "the user's id",
}


@dataclass
class LogStatistics:
    """What reading the log with a first draft showed."""

    outcome_rates: dict[str, float] = field(default_factory=dict)  # by name: the fraction of items
    median_size: int = 0
    max_position: int = 0  # the 99th percentile of the positions shown
    order_score: Column | None = None  # the item field that explains the logged order
    order_correlation: float = 0  # its Kendall correlation with that order
    notes: list[str] = field(default_factory=list)


class DefinitionWriter:
    """Names the fields and outcomes of `schema`, and writes it as TOML. `source_name` is the log's file name."""

    def __init__(self, schema: InferredSchema, source_name: str) -> None:
        self._schema, self._source_name = schema, source_name
        self._claimed_names = {*LOG_COLUMNS, *SEARCH_PATHS, *OUTCOME_PATHS, "ndcg", "conversion", *schema.outcome_types}
        self.outcome_names = list(schema.outcome_types)
        self._outcome_headers: dict[str, str] = {}
        self._grade_gains: dict[str, int] = {}
        for header in schema.outcome_headers:
            for grade in schema.grades.get(header) or [0]:
                name = self._claim_name(header.rpartition(".")[2] + (f" {grade}" if grade else ""))
                self.outcome_names.append(name)
                self._outcome_headers[name] = f"{header} >= {grade}" if grade else header
                self._grade_gains |= {name: grade} if grade else {}
        self.field_names = {
            column: self._claim_name(column.name if schema.paths is None else column.header.rpartition(".")[2])
            for column in (*schema.context, *schema.items)
        }

        if schema.template:  # a catalog message is flat, so its keys must be the fields' names
            self.field_names |= {c: c.header for c in schema.catalog if c.header not in self._claimed_names}

    def _claim_name(self, header: str) -> str:
        name = normalize_header(header) or "field"
        while name in self._claimed_names:
            name += "_field"
        self._claimed_names.add(name)
        return name

    def format_definition(self, statistics: LogStatistics) -> str:
        """Return the definition's TOML text."""
        schema, size = self._schema, statistics.median_size
        outcomes = sorted(self.outcome_names, key=lambda name: -statistics.outcome_rates.get(name, 0))
        metrics = self._build_metrics(outcomes[-1])
        top_k = 30 if size >= 60 else min(10, max(2, size // 2))
        for metric in metrics.values():
            if "outcome" in metric and statistics.max_position > top_k:
                metric["top_k"] = min(statistics.max_position, MAX_TOP_K)
        policies = _build_policies(metrics)
        document = tomlkit.document()
        for line in (*self._describe_roles(), *statistics.notes):
            document.add(tomlkit.comment(line))
        _add_entry(document, "name", normalize_header(self._source_name.partition(".")[0]) or "juggler")
        _add_entry(
            document,
            "top_k",
            top_k,
            f"the positions that a metric covers by default; a typical search has {size} items",
        )
        _add_entry(document, "policy", next(iter(policies)), "the one that is trained and served")
        self._add_fields(_add_section(document, "context", "The same for every item of a search."), schema.context)
        self._add_fields(_add_section(document, "items", "Known about each item before it is ranked."), schema.items)
        if schema.excluded:
            _add_comments(document, "Left out:", *(f"  {c.header!r}: {why}" for c, why in schema.excluded.items()))
        if catalog := [self.field_names[column] for column in schema.catalog if column in schema.items]:
            _add_section(
                document, "catalog", "Looked up by item id, in --catalog FILE or on the catalog topic.", fields=catalog
            )
        history = [self.field_names[c] for c, kind in schema.items.items() if kind != "number" and not c.is_flag]
        if history and "user_id" in schema.roles:
            example = tomlkit.dumps({"history": {"fields": history}}).splitlines()
            _add_comments(document, "To personalize by each user's earlier outcomes, which stores them, add:", *example)
        section = _add_section(document, "outcomes", "The gain of each outcome. The rarer, the larger: set your own.")
        for name, gain in zip(outcomes, np.linspace(1, 5, len(outcomes)).round().astype(int).tolist(), strict=True):
            rate = statistics.outcome_rates.get(name, 0)
            _add_entry(section, name, self._grade_gains.get(name, gain), f"on {rate:.1%} of items")
        engine, comment = self._choose_engine(statistics)
        _add_section(document, "adjustments", comment, engine=engine | {"range": [0.5, 1.5]})
        if schema.randomized:
            comment = "True where the order shown was random, which measures position bias."
            _add_section(document, "position_bias", comment, randomized=schema.randomized.header)
        _add_section(
            document,
            "metrics",
            "What each stakeholder wants; higher is better. Outcomes count in every position shown.",
            **metrics,
        )
        _add_section(
            document, "policies", "The metrics that must rise together. `juggler evaluate` compares them.", **policies
        )
        if columns := self._build_columns():
            _add_section(document, "columns", "Our name = the table's column. Messages use our names.", **columns)
        if paths := self._build_paths():
            _add_section(document, "paths", "Our name = where it is in a message.", **paths)
        if schema.template:
            section = _add_section(document, "transforms", "jq: from one of your records to Juggler's messages.")
            for name, expression in schema.template.transforms.items():
                if name != "catalog" or catalog:
                    section.add(name, tomlkit.string(expression, literal=True, multiline=True))
        return tomlkit.dumps(document)

    def _describe_roles(self) -> list[str]:
        schema = self._schema
        lines = [f"Drafted from {self._source_name!r}. Check these inferences, then run `juggler validate`."]
        if schema.template:
            lines.append(f"  the records are those of {schema.template.name}")
        else:
            lines += [f"  {column.header!r} is {_ROLE_DESCRIPTIONS[role]}" for role, column in schema.roles.items()]
        if "timestamp" not in schema.roles:
            lines.append("  no column is the time of the search, so those with the highest ids count as the newest")
        return lines

    def _add_fields(self, section: Table, kinds: dict[Column, str]) -> None:
        for column, kind in kinds.items():
            examples = ", ".join(repr(str(cell)[:24]) for cell in column.examples[:3])
            _add_entry(
                section, self.field_names[column], kind, examples.replace("'", "") if kind == "number" else examples
            )

    def _find_numbers(self, pattern: str) -> list[Column]:
        """Return the number fields of items that match `pattern`, less historical values and aggregates of another."""
        columns = [c for c, kind in self._schema.items.items() if kind == "number" and c.is_named(pattern)]
        current = [column for column in columns if not column.is_named(names.HISTORICAL)]
        return current or [column for column in columns if not column.is_named(r"hist\w*|prev\w*|past|old")]

    def _choose_engine(self, statistics: LogStatistics) -> tuple[dict[str, Any], str]:
        score, correlation = statistics.order_score, statistics.order_correlation
        if score and correlation == 1:
            comment = f"{score.header!r} reproduces the logged order, so lift is against what you run today."
        elif score:
            comment = (
                f"{score.header!r} explains the logged order (Kendall's tau {correlation:.2f}); lift is against it."
            )
        elif self._schema.has_order:
            comment = "Default weights keep the incoming order, so lift is against what you run today."
            return {"kind": "position"}, comment
        elif score := next(iter(self._find_numbers(names.SCORE)), None):
            comment = f"The log has no positions. This assumes that you rank by {score.header!r} today."
        else:
            comment = "The log has no positions and no score, so items arrive in the order of their ids. Add positions."
            return {"kind": "position"}, comment
        return {"field": self.field_names[score], "transform": "zscore"}, comment

    def _build_metrics(self, rarest_outcome: str) -> dict[str, dict[str, Any]]:
        metrics = {
            "ndcg": {"kind": "ndcg", "stakeholder": "customers"},
            "conversion": {"kind": "rate", "outcome": rarest_outcome, "stakeholder": "customers"},
        }

        def add_metric(column: Column, kind: str, stakeholder: str, **keys: str) -> None:
            name = self.field_names[column]
            metrics[name] = {"kind": kind, "field": name, **keys, "stakeholder": stakeholder}

        for pattern, best in ((names.LOW_IS_BEST, "low"), (names.HIGH_IS_BEST, "high")):
            for column in self._find_numbers(pattern)[:1]:
                add_metric(column, "kendall", "customers", best=best)
        groups = [column for column, kind in self._schema.items.items() if kind == "category"]
        for column in sorted(groups, key=lambda column: (not column.is_named(names.SUPPLIER), column.is_flag))[:1]:
            add_metric(column, "fairness", "providers")
        for column in self._find_numbers(names.EARNINGS)[:1]:
            add_metric(column, "value", "system", outcome=rarest_outcome)
        return metrics

    def _build_columns(self) -> dict[str, str]:
        schema = self._schema
        is_table = schema.paths is None
        headers = {role: column.header for role, column in schema.roles.items()} if is_table else {}
        headers |= self._outcome_headers
        headers |= {
            self.field_names[column]: column.header
            for column in (*schema.context, *schema.items)
            if is_table or column in schema.catalog
        }
        if "position" in headers and any(column.name == "arrival" for column in schema.excluded):
            headers["arrival"] = headers["position"]
        return {name: header for name, header in headers.items() if name != header}

    def _build_paths(self) -> dict[str, str]:
        schema = self._schema
        if schema.paths is None:
            return {}
        paths = {
            "id" if role == "item_id" else role: column.header for role, column in schema.roles.items()
        } | schema.paths
        paths |= {self.field_names[c]: c.header for c in (*schema.context, *schema.items) if c not in schema.catalog}
        defaults = {self.field_names[column]: f"context.{self.field_names[column]}" for column in schema.context}
        defaults |= {"outcome_search_id": paths["search_id"], "outcome_type": "type"}
        return {name: path for name, path in paths.items() if path != defaults.get(name, name)}


def _build_policies(metrics: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    def list_metrics(*kinds: str) -> list[str]:
        return [name for name, metric in metrics.items() if metric["kind"] in kinds]

    policies: dict[str, dict[str, Any]] = {}
    if others := list_metrics("fairness", "value"):
        policies["everyone"] = {"improve": ["ndcg", *others]}
    policies["customers"] = {"improve": list_metrics("ndcg", "kendall")}
    if earnings := list_metrics("value"):
        policies["earnings"] = {"improve": earnings, "floors": {"conversion": "0%"}}
    return policies


def _add_comments(document: tomlkit.TOMLDocument, *lines: str) -> None:
    document.add(tomlkit.nl())
    for line in lines:
        document.add(tomlkit.comment(line))


def _add_section(document: tomlkit.TOMLDocument, name: str, comment: str, /, **entries: Any) -> Table:
    _add_comments(document, comment)
    section = tomlkit.table()
    document.add(name, section)
    section.trivia.indent = ""
    for key, value in entries.items():
        _add_entry(section, key, value)
    return section


def _add_entry(parent: Any, key: str, value: Any, comment: str = "") -> None:
    item = _to_inline_item(value)
    if comment:
        item.comment(comment)
        item.trivia.comment_ws = " " * max(2, 31 - len(key) - len(item.as_string()))
    parent.add(key, item)


def _to_inline_item(value: Any) -> Any:
    if not isinstance(value, dict):
        return tomlkit.item(value)
    entries = (f"{tomlkit.key(key).as_string()} = {_to_inline_item(entry).as_string()}" for key, entry in value.items())
    return tomlkit.value(f"{{ {', '.join(entries)} }}")
