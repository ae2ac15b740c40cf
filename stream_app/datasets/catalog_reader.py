"""Reading a catalog from a table or from a dump of catalog messages."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np

from stream_app.config.definition import Definition
from stream_app.datasets.block_store import select_rows
from stream_app.datasets.chunk_assembly import get_list_name
from stream_app.datasets.column_mapping import find_catalog_id_column, find_column, require_columns
from stream_app.datasets.files import LogError
from stream_app.datasets.message_collector import add_message_repairs
from stream_app.datasets.record_files import RECORD_BATCH_SIZE, is_json_file, iter_record_batches
from stream_app.datasets.repair_report import RepairReport
from stream_app.datasets.sources import resolve_sources
from stream_app.datasets.table_collector import iter_parsed_rows
from stream_app.datasets.table_sources import open_table
from stream_app.datasets.tables import Table
from stream_app.enrichment.catalog import Catalog
from stream_app.messages.catalog_decoder import CatalogDecoder, CatalogUpdate, DecodedCatalog, get_catalog_kinds


def load_catalog(definition: Definition, source: Any, report: RepairReport | None = None) -> Catalog:
    """Return the catalog in `source`: a path, a data frame, catalog messages as dicts, or a `Catalog` itself.

    The last row of an id wins. Repairs are counted in `report`. Raises LogError.
    """
    if isinstance(source, Catalog):
        return source
    catalog = Catalog(definition)
    for update in iter_catalog_updates(definition, source, report):
        catalog.upsert(update.item_ids, update.items, update.labels, update.item_lists)
        catalog.delete(update.deleted_ids)
    return catalog


def iter_catalog_updates(
    definition: Definition, source: Any, report: RepairReport | None = None
) -> Iterator[CatalogUpdate]:
    """Yield the content of `source` in batches. The arguments are those of `load_catalog`."""
    kinds = get_catalog_kinds(definition)
    if not kinds:
        raise LogError("a catalog was given, but the definition has no [catalog] with the `fields` to look up in it")
    catalog_report = RepairReport()
    sources, messages = resolve_sources(source)
    yield from _iter_updates(definition, sources, messages, catalog_report)
    catalog_report.require_readable(kinds, "the catalog")
    if report is not None:
        report.counts.update(catalog_report.counts)
        report.examples |= catalog_report.examples


def _iter_updates(
    definition: Definition, sources: list[Any], messages: Any, report: RepairReport
) -> Iterator[CatalogUpdate]:
    decoder = CatalogDecoder(definition)
    has_transform = "catalog" in definition.transforms
    for dicts in batched(messages, RECORD_BATCH_SIZE, strict=False):
        yield _count_repairs(decoder.convert(dicts), "message", range(1, len(dicts) + 1), definition, report)
    for source in sources:
        table = None if has_transform and is_json_file(source) else open_table(source)
        if table and (
            not has_transform or find_catalog_id_column(table, definition.columns.get("item_id")) is not None
        ):
            yield from _iter_table_updates(definition, table, report)
            continue
        for records, _ in iter_record_batches(source):
            numbers, values = zip(*records, strict=True)
            yield _count_repairs(decoder.decode(values), f"{source}, line", numbers, definition, report)


def _count_repairs(
    decoded: DecodedCatalog, location: str, numbers: Any, definition: Definition, report: RepairReport
) -> CatalogUpdate:
    add_message_repairs(report, decoded.repairs)
    for index, reason in decoded.rejected:
        report.add("rejected", "catalog", example=f"{location} {numbers[index]}: {reason}")
    for name, row in zip(definition.catalog.fields, decoded.update.items, strict=True):
        report.readable_counts[name] += int(np.count_nonzero(np.isfinite(row)))
    return decoded.update


def _iter_table_updates(definition: Definition, table: Table, report: RepairReport) -> Iterator[CatalogUpdate]:
    kinds = get_catalog_kinds(definition)
    indices = {name: find_column(table, [definition.columns.get(name, name), name]) for name in kinds}
    indices["item_id"] = find_catalog_id_column(table, definition.columns.get("item_id"))
    columns = {name: index for name, index in indices.items() if index is not None}
    require_columns(definition, table, columns, ["item_id", *kinds])
    labels: dict[float, str] = {}
    for rows, _ in iter_parsed_rows(table, columns, kinds, {}, report, labels, can_expand=False):
        ids, id_indices = rows.parse_ids("item_id")
        row_ids = np.array(ids, object)[id_indices].tolist()
        last_rows = dict(zip(row_ids, range(len(row_ids)), strict=True))
        if last_rows.pop(None, None) is not None:
            report.add("no id", "catalog", row_ids.count(None))
        block = rows.parse_fields(kinds)
        if len(last_rows) < len(row_ids):
            block = select_rows(block, np.fromiter(last_rows.values(), np.int64, len(last_rows)))
        item_lists = {name: block[get_list_name(name)] for name, kind in kinds.items() if kind == "categories"}
        yield CatalogUpdate(list(last_rows), np.array([block[name] for name in kinds]), item_lists, labels, [])
