import tomllib
from fnmatch import fnmatch

from tests.support.manual import ROOT

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def test_wheel_includes_every_source_and_data_file():
    patterns = ["*.py", *SETUPTOOLS["package-data"]["*"]]
    excluded = [
        str(path)
        for path in (ROOT / "stream_app").rglob("*.*")
        if "__pycache__" not in path.parts
        and not (
            ".".join(path.parent.relative_to(ROOT).parts) in SETUPTOOLS["packages"]
            and any(fnmatch(path.name, pattern) for pattern in patterns)
        )
    ]
    assert excluded == []
