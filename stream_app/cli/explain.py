"""`juggler explain`."""

from typing import Any

import click

from stream_app.cli.options import REDIS, with_settings
from stream_app.cli.output import print_json, print_line, print_table
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
lazy from stream_app.reporting.search_explanation import explain_journaled_search
lazy from stream_app.storage.redis_store import RedisStore


@click.command("explain")
@click.argument("search_id")
@click.argument("item_id", required=False)
@click.option("--model", "model_path", metavar="FILE", help="The model that served it, if the registry lacks that.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each item's score terms.")
@with_settings(*REDIS)
def command(search_id: str, item_id: str | None, model_path: str | None, as_json: bool, settings: Settings) -> None:
    """Say why a journaled search was ranked as it was.

    With ITEM_ID, print that item's explanation, which names no other item and can be sent to its supplier.
    """
    pages = explain_journaled_search(RedisStore(settings), search_id, model_path)
    if item_id is not None:
        explanation = _find_item(pages, search_id, item_id)
        if as_json:
            print_json(explanation)
        else:
            print_line(f"Item {item_id} in search {search_id}: {explanation['text']}")
    elif as_json:
        print_json(pages[0] | ({"later_pages": pages[1:]} if pages[1:] else {}))
    else:
        for number, page in enumerate(pages, 1):
            _print_page(page, f", page {number}" if pages[1:] else "")


def _is_from_earlier_page(explanation: dict[str, Any]) -> bool:
    return any(rule["rule"] == "previous_items" and rule["applies_to_item"] for rule in explanation["rules"])


def _find_item(pages: list[dict[str, Any]], search_id: str, item_id: str) -> dict[str, Any]:
    """Return the item's explanation from the last page that was free to move it."""
    matches: list[dict[str, Any]] = [e for page in pages for e in page["explanations"] if e["item_id"] == item_id]
    if not matches:
        raise JugglerError(f"Search {search_id} has no item {item_id}: the search engine did not return it.")
    return next((match for match in reversed(matches) if not _is_from_earlier_page(match)), matches[0])


def _print_page(page: dict[str, Any], title_suffix: str) -> None:
    details = ", ".join(f"{key} {page[key]}" for key in ("arm", "policy", "model") if page[key])
    rows = [
        (entry["position"], entry["item_id"], entry["default_position"], entry["text"].partition(". ")[2])
        for entry in page["explanations"]
        if not _is_from_earlier_page(entry)
    ]
    print_table(("position", "item", "default", "why"), rows, f"Search {page['search_id']}{title_suffix} ({details})")
