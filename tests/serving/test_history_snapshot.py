import asyncio
from pathlib import Path

import pytest

from stream_app.config.definition_loader import load_definition
from stream_app.enrichment.history import UserHistory
from stream_app.serving.history_snapshot import SnapshotHeader, load_history, save_history

DEFINITION = load_definition(Path(__file__).parents[1] / "support" / "plain_catalog.toml")
HEADER = SnapshotHeader(offsets=[("outcomes", 0, 7)], tombstones={"ab": 1.0})


@pytest.fixture
def path(tmp_path):
    history = UserHistory(DEFINITION)
    for number in range(50):
        history.add_outcome(f"user-{number}", "item", "click", 1.0)
    asyncio.run(save_history(tmp_path / "state" / "snapshot", HEADER, history))
    return tmp_path / "state" / "snapshot"


def test_snapshot_round_trips_and_only_its_owner_can_read_it(path):
    history = UserHistory(DEFINITION)
    assert (load_history(path, history), len(history)) == (HEADER, 50)
    assert (path.stat().st_mode & 0o777, b"user-" in path.read_bytes()) == (0o600, False)


def test_snapshot_truncated_anywhere_has_no_offsets_so_that_all_outcomes_are_read_again(path):
    content = path.read_bytes()
    for length in range(0, len(content), 3):
        path.write_bytes(content[:length])
        assert load_history(path, UserHistory(DEFINITION)) == SnapshotHeader()
