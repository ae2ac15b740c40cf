"""The Quix Streams peers' own environment. Quix Streams pins a confluent-kafka that has no wheel for Python 3.15."""

import functools
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

PYTHON_VERSION = "3.14"
_ROOT = Path(__file__).parents[2]
_DIRECTORY = _ROOT / ".venv" / "quix"
_MATCHED_PACKAGES = ("numba", "numpy", "msgspec", "lightgbm")  # the ranker must run on the same releases everywhere
# Python 3.14 has no lazy imports. Those that are circular fail when they are eager, and the peers use none of them.
_OPTIONAL_IMPORT_PREFIX = 'with __import__("contextlib").suppress(ImportError): '


@functools.cache
def prepare_quix_environment():
    """Create or update the environment, and return the command that starts its interpreter."""
    interpreter = _DIRECTORY / "bin" / "python"
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    if not interpreter.exists():
        subprocess.run([uv, "venv", "--quiet", "--no-project", "--python", PYTHON_VERSION, _DIRECTORY], check=True)
    requirements = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    requirements += ["quixstreams", *(f"{name}=={version(name)}" for name in _MATCHED_PACKAGES)]
    subprocess.run([uv, "pip", "install", "--quiet", "--python", interpreter, *requirements], check=True)
    _copy_sources(_DIRECTORY / "lib" / f"python{PYTHON_VERSION}" / "site-packages")
    return [interpreter, "-I"]  # isolated mode keeps the checkout's own sources off the path


def _copy_sources(target_directory):
    """Copy Juggler and the peers with their lazy imports made eager. Unchanged files keep their compiled kernels."""
    for path in [*_ROOT.glob("stream_app/**/*.py"), *_ROOT.glob("benchmarks/peers/*.py")]:
        is_public_api = path == _ROOT / "stream_app" / "__init__.py"
        source = "" if is_public_api else re.sub(r"(?m)^lazy ", _OPTIONAL_IMPORT_PREFIX, path.read_text())
        target = target_directory / path.relative_to(_ROOT)
        if not target.exists() or target.read_text() != source:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(source)
