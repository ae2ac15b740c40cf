"""Synthetic searches as the records of well-known trackers."""

import json
from datetime import timedelta
from itertools import groupby
from operator import itemgetter

from tests.support.sample_logs import generate_impressions


def generate_records(convert_search, **options):
    """Yield the records that `convert_search` makes of each search, given its first row and all its rows."""
    for _, rows in groupby(generate_impressions(**options), itemgetter("search")):
        rows = [row | {"item": f"p{row['item']}", "search": f"q{row['search']}"} for row in rows]
        yield from convert_search(rows[0], rows)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _format_time(row, seconds=0):
    return (row["time"] + timedelta(seconds=seconds)).isoformat()


def _select_rows(rows, outcome):
    return [row for row in rows if row[outcome]]


def to_metarank_records(search, rows):
    def to_fields(row, *names):
        return [{"name": name, "value": row[name]} for name in names]

    base = {"timestamp": str(int(search["time"].timestamp() * 1000)), "user": search["user"]}
    for row in rows:
        yield {"event": "item", "id": "e", "item": row["item"], "fields": to_fields(row, "rating")}
    items = [{"id": row["item"], "fields": to_fields(row, "price")} for row in rows]
    yield base | {"event": "ranking", "id": search["search"], "fields": to_fields(search, "device"), "items": items}
    for outcome, name in (("click", "click"), ("buy", "purchase")):
        for row in _select_rows(rows, outcome):
            yield base | {"event": "interaction", "ranking": row["search"], "type": name, "item": row["item"]}


def to_ubi_records(search, rows, *, impressions=False):
    """With `impressions`, the query has no hits, and each item has an event with a zero-based ordinal."""
    base = {"query_id": search["search"], "client_id": search["user"], "timestamp": _format_time(search)}
    yield {"index": {"_index": "ubi_queries"}}
    hits = {} if impressions else {"query_response_hit_ids": [row["item"] for row in rows]}
    yield base | hits | {"user_query": "lamp", "query_attributes": {"device": search["device"]}}
    actions = [("impression", rows)] if impressions else []
    for name, selected in (*actions, ("click", _select_rows(rows, "click")), ("purchase", _select_rows(rows, "buy"))):
        for row in selected:
            attributes = {"object": {"object_id": row["item"]}, "position": {"ordinal": row["position"] - 1}}
            yield {"index": {"_index": "ubi_events"}}
            yield base | {"action_name": name, "event_attributes": attributes}


def to_algolia_records(search, rows):
    hits = [{"objectID": row["item"], "price": row["price"], "_highlightResult": {"name": "x"}} for row in rows]
    yield {"queryID": search["search"], "query": search["device"], "hits": hits}
    base = {"userToken": search["user"], "queryID": search["search"]}
    if clicks := _select_rows(rows, "click"):
        yield base | {"eventType": "click", "objectIDs": [row["item"] for row in clicks]}
    if purchases := _select_rows(rows, "buy"):
        event = {"eventType": "conversion", "eventSubtype": "purchase", "objectIDs": [row["item"] for row in purchases]}
        data = [{"queryID": row["search"], "price": str(row["price"]), "quantity": 2} for row in purchases]
        yield {"events": [event | {"objectData": data}]}


def to_segment_records(search, rows, *, list_id=None):
    """An order has no list id. With `list_id`, all lists have that one."""

    def to_record(event, seconds, **properties):
        base = {"type": "track", "messageId": f"{search['search']}-{seconds}", "userId": search["user"]}
        return base | {"event": event, "timestamp": _format_time(search, seconds), "properties": properties}

    def to_products(rows):
        return [{"product_id": row["item"], "price": row["price"], "quantity": 2} for row in rows]

    list_id = list_id or search["search"]
    yield {"type": "identify", "userId": search["user"]}
    yield to_record("Product List Viewed", 0, list_id=list_id, category=search["device"], products=to_products(rows))
    for row in _select_rows(rows, "click"):
        yield to_record("Product Clicked", 5, list_id=list_id, product_id=row["item"])
    if purchases := _select_rows(rows, "buy"):
        yield to_record("Order Completed", 30, order_id=search["search"], products=to_products(purchases))


def to_ga4_records(search, rows):
    events = (
        ("view_item_list", rows),
        ("select_item", _select_rows(rows, "click")),
        ("purchase", _select_rows(rows, "buy")),
    )
    for seconds, (name, selected) in enumerate(events):
        key = "transaction_id" if name == "purchase" else "search_id"
        yield {
            "event_name": name,
            "event_timestamp": str(int(search["time"].timestamp() + seconds) * 10**6),
            "user_pseudo_id": search["user"],
            "device": {"category": search["device"]},
            "event_params": [{"key": key, "value": {"string_value": search["search"]}}],
            "items": [
                {"item_id": row["item"], "price": row["price"], "quantity": 2, "item_brand": "(not set)"}
                for row in selected
            ],
        }


def to_snowplow_records(search, rows, *, self_describing=False):
    vendor = "com.snowplowanalytics.snowplow.ecommerce"
    events = (
        ("list_view", rows),
        ("list_click", _select_rows(rows, "click")),
        ("transaction", _select_rows(rows, "buy")),
    )
    for seconds, (name, selected) in enumerate(events):
        action = {"type": name, "name": search["device"]}
        products = [
            {"id": row["item"], "price": row["price"], "position": row["position"], "quantity": 2}
            for row in reversed(selected)
        ]
        record = {
            "event_id": f"{search['search']}-{seconds}",
            "domain_userid": search["user"],
            "derived_tstamp": _format_time(search, seconds),
        }
        if self_describing:
            event = {"data": {"schema": f"iglu:{vendor}/snowplow_ecommerce_action/jsonschema/1-0-2", "data": action}}
            contexts = {"data": [{"schema": f"iglu:{vendor}/product/jsonschema/1-0-0", "data": p} for p in products]}
            yield record | {"unstruct_event": json.dumps(event), "contexts": json.dumps(contexts)}
        else:
            prefix = vendor.replace(".", "_")
            yield record | {
                f"unstruct_event_{prefix}_snowplow_ecommerce_action_1": action,
                f"contexts_{prefix}_product_1": products,
            }
