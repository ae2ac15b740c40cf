"""A column of any type, in any role, is read or refused with a cause."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from stream_app.config.definition_loader import parse_definition
from stream_app.datasets.files import LogError
from stream_app.datasets.log_reader import read_log

DEFINITION = parse_definition("""
items = { cost = "number" }
outcomes = { tap = 1 }
adjustments.engine = { kind = "position" }
policies.all.improve = ["ndcg"]
""")
ROW_COUNT = 100
COLUMNS = {
    "search_id": [f"s{row // 5}" for row in range(ROW_COUNT)],
    "user_id": [f"u{row // 5}" for row in range(ROW_COUNT)],
    "item_id": [f"i{row}" for row in range(ROW_COUNT)],
    "cost": [row / 2 for row in range(ROW_COUNT)],
    "tap": [row % 5 == 0 for row in range(ROW_COUNT)],
}


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("search_id", [1, 2], "'search_id' holds lists"),
        ("user_id", ["a", "b"], "'user_id' holds lists"),
        ("item_id", [[1], [2]], "'item_id' holds lists of lists"),
        ("cost", [1.0, 2.0], "'cost' holds lists"),
        ("cost", decimal.Decimal(10**45), "cannot read the table"),
        ("cost", datetime.time(3), "cost"),
    ],
)
def test_column_of_a_wrong_type_is_refused_with_the_cause(name, cell, reason):
    with pytest.raises(LogError, match=reason):
        read_log(DEFINITION, pa.table(COLUMNS | {name: [cell] * ROW_COUNT}))


def test_half_precision_floats_keep_their_values():
    frame = pd.DataFrame(COLUMNS).astype({"cost": np.float16})
    assert read_log(DEFINITION, frame).batch.items[0].tolist() == COLUMNS["cost"]


@pytest.mark.parametrize("orient", ["columns", "split"])
def test_json_by_column_is_refused_by_name(tmp_path, orient):
    pd.DataFrame(COLUMNS).to_json(tmp_path / "log.json", orient=orient)
    with pytest.raises(LogError, match="pandas' JSON by column"):
        read_log(DEFINITION, tmp_path / "log.json")
