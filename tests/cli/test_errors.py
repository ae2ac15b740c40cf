import numpy as np
from click.testing import CliRunner

from stream_app.cli import main, schema


def test_out_of_memory_prints_one_line_with_the_size(monkeypatch):
    monkeypatch.setattr(schema.command, "callback", lambda **_: np.empty(2**57))
    result = CliRunner().invoke(main, ["schema", "hotels"])
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert "out of memory" in line
    assert "1.00 EiB" in line
