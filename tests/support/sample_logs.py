"""Synthetic logs of several domains, with the headers that their owners would use."""

import csv
import json
from datetime import UTC, datetime, timedelta

import numpy as np

START = datetime(2026, 3, 1, tzinfo=UTC)


def generate_impressions(search_count=600, size=16, item_count=300, seed=0):
    """Yield rows of a shop whose engine sorts by a noisy score, and whose users prefer cheap, well-rated items."""
    rng = np.random.default_rng(seed)
    price = rng.lognormal(3.5, 0.6, item_count).round(2)
    rating = rng.uniform(2.5, 5, item_count).round(1)
    margin = (price * rng.uniform(0.05, 0.4, item_count)).round(2)
    seller, flag, quality = rng.zipf(1.6, item_count) % 12, rng.random(item_count) < 0.2, rng.normal(size=item_count)
    for search in range(search_count):
        items = rng.choice(item_count, size, replace=False)
        scores = quality[items] + rng.normal(size=size)
        device = rng.choice(["phone", "desk"])
        for position, index in enumerate(np.argsort(-scores), 1):
            item = items[index]
            relevance = 0.6 * quality[item] + 0.8 * (rating[item] - 4) - 0.9 * (np.log(price[item]) - 3.5)
            click = rng.random() < min(0.9, 0.16 * np.exp(relevance) / position**0.6)
            yield {
                "search": search + 1,
                "user": f"u{search * 7 % 400}",
                "time": START + timedelta(minutes=search),
                "device": str(device),
                "item": int(item),
                "score": round(float(scores[index]), 4),
                "price": float(price[item]),
                "rating": float(rating[item]),
                "margin": float(margin[item]),
                "seller": int(seller[item]),
                "flag": bool(flag[item]),
                "position": position,
                "click": bool(click),
                "buy": bool(click and rng.random() < 0.35),
            }


def to_grocery_row(row):
    """Zero-based positions, a title, and two columns with target leakage."""
    return {
        "Request ID": f"r-{row['search']}",
        "Created At": row["time"].isoformat(),
        "Customer ID": row["user"],
        "Device": row["device"],
        "SKU": f"{row['item']:05}",
        "Title": f"Tin no. {row['item']}, large",
        "Unit Price": row["price"],
        "Avg Rating": row["rating"],
        "Margin (EUR)": row["margin"],
        "Seller ID": row["seller"],
        "Organic": row["flag"],
        "Slot": row["position"] - 1,
        "Clicked": row["click"],
        "Purchased": row["buy"],
        "Dwell Seconds": 3 + row["item"] % 40 if row["click"] else "",
        "Revenue": row["price"] if row["buy"] else 0,
    }


def to_job_row(row):
    """Sessions of several searches, `position` as a job's title, and two kinds of rank."""
    return {
        "sessionId": row["search"] // 3,
        "serpId": row["search"],
        "ts": int(row["time"].timestamp() * 1000),
        "jobId": row["item"],
        "position": ["cook", "clerk", "nurse"][row["item"] % 3],
        "company": f"firm {row['seller']}",
        "salary": row["rating"] * 10_000,
        "easyApply": int(row["flag"]),
        "cpc": row["margin"],
        "displayRank": row["position"],
        "applied": int(row["click"]),
    }


def to_ferry_row(row):
    """Headers in another language, with an `arrival` that is a date."""
    return {
        "suche": row["search"],
        "arrival": (row["time"] + timedelta(days=9)).date(),
        "fähre": f"F{row['item']}",
        "preis": row["price"],
        "kabine": int(row["flag"]),
        "platz": row["position"],
        "geklickt": int(row["click"]),
        "gebucht": int(row["buy"]),
    }


def write_table(path, convert_row, **options):
    rows = [convert_row(row) for row in generate_impressions(**options)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows[index] for index in np.random.default_rng(1).permutation(len(rows)))
    return path


def write_search_engine_dump(path, **options):
    """Responses as Elasticsearch lays them out, and events from a tracker."""
    searches, events = {}, []
    for row in generate_impressions(**options):
        request = {"id": f"q{row['search']}", "device": row["device"]}
        search = {"request": request, "@timestamp": row["time"].isoformat(), "hits": {"hits": []}}
        source = {name: row[name] for name in ("price", "rating", "margin", "seller")}
        hit = {"_id": str(row["item"]), "_score": row["score"], "_source": source}
        searches.setdefault(row["search"], search)["hits"]["hits"].append(hit)
        events += [
            {"query": request["id"], "product": row["item"], "event": name} for name in ("click", "buy") if row[name]
        ]
    path.write_text("".join(json.dumps(message) + "\n" for message in [*events, *searches.values()]))
    return path
