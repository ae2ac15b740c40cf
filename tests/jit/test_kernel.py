import subprocess
import sys

import pytest

SOURCES = {
    "constants.py": "OFFSET = 1\n",
    "helpers.py": """
from constants import OFFSET
from stream_app.jit.kernel import kernel_helper

@kernel_helper
def scale_value(value):
    return 10 * value + OFFSET
""",
    "main.py": """
from helpers import scale_value
from stream_app.jit.kernel import kernel

@kernel
def compute_result(value):
    return scale_value(value)

print(compute_result(2), sum(compute_result.stats.cache_hits.values()))
""",
}


@pytest.mark.parametrize(("edited_file", "expected"), [("helpers.py", "141"), ("constants.py", "27")])
def test_cache_is_reused_until_a_dependency_in_another_file_changes(edited_file, expected, tmp_path):
    def run_kernel():
        return subprocess.check_output([sys.executable, "-B", tmp_path / "main.py"], text=True).split()

    for name, source in SOURCES.items():
        (tmp_path / name).write_text(source)
    assert run_kernel() == ["21", "0"]
    assert run_kernel() == ["21", "1"]
    (tmp_path / edited_file).write_text(SOURCES[edited_file].replace("1", "7"))
    assert run_kernel() == [expected, "0"]
