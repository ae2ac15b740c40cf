"""Find Java, Redis and Apache Kafka, fetching into the user's cache what the machine lacks."""

import asyncio
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import platformdirs
from filelock import FileLock
lazy import pooch
lazy import rattler
lazy from jgo.constants import MAVEN_CENTRAL_URL

from stream_app.errors import JugglerError
from stream_app.progress import ProgressCallback, ignore_progress

_DOWNLOAD_TIMEOUT_SECONDS = 60


class ServiceError(JugglerError):
    """A local service could not be fetched or started."""


def find_java(progress: ProgressCallback = ignore_progress) -> str:
    """Return the path of a Java that Kafka runs on: 17 or later."""
    if path := shutil.which("java"):
        result = subprocess.run([path, "-version"], capture_output=True, text=True, check=False)
        version = re.search(r'version "(\d+)', result.stderr)
        if version and int(version[1]) >= 17:
            return path
    return _install_from_conda_forge("java", "openjdk 21.*", progress)


def find_redis_server(progress: ProgressCallback = ignore_progress) -> str:
    return shutil.which("redis-server") or _install_from_conda_forge("redis-server", "redis-server >=7", progress)


def get_kafka_classpath(progress: ProgressCallback = ignore_progress) -> str:
    """Return the class path of the jars listed in `kafka.sha256`. Downloads are checked against their sums."""
    lines = files(__package__).joinpath("kafka.sha256").read_text().splitlines()
    checksums = {artifact: checksum for checksum, artifact in map(str.split, lines)}
    directory = _get_cache_directory("kafka")
    jars = {artifact: directory / Path(artifact).name for artifact in checksums}

    def download_jar(artifact: str) -> None:
        name, downloader = jars[artifact].name, pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_SECONDS)
        url = f"{_get_maven_url().rstrip('/')}/{artifact}"
        try:
            pooch.retrieve(url, checksums[artifact], name, directory, downloader=downloader)
        except OSError as error:
            raise ServiceError(
                f"Could not download {name}: {error}. Check the network, or name a Maven mirror in JUGGLER_MAVEN."
            ) from None
        except ValueError:
            raise ServiceError(f"The download of {name} has the wrong checksum.") from None

    with FileLock(directory / "lock"), ThreadPoolExecutor(8) as pool:
        missing = [artifact for artifact, jar in jars.items() if not jar.exists()]
        if missing:
            pooch.get_logger().setLevel("WARNING")
        for done_count, _ in enumerate(pool.map(download_jar, missing), 1):
            progress("Fetching Kafka", done_count / len(missing))
    return os.pathsep.join(map(str, jars.values()))


def _get_maven_url() -> str:
    return os.environ.get("JUGGLER_MAVEN") or str(MAVEN_CENTRAL_URL)


def _install_from_conda_forge(program: str, package: str, progress: ProgressCallback) -> str:
    directory = _get_cache_directory(program)
    with FileLock(directory / "lock"):
        if not (directory / "complete").exists():
            progress(f"Fetching {program}", 0)
            try:
                asyncio.run(_install_package(package, directory / "env"))
            except Exception as error:  # rattler's errors share no base class
                raise ServiceError(
                    f"Could not download_jar {program} from conda-forge: {error}. "
                    f"Check the network, or put {program} on the PATH."
                ) from None
            (directory / "complete").touch()
            progress(f"Fetching {program}", 1)
    return str(directory / "env" / "bin" / program)


async def _install_package(package: str, prefix: Path) -> None:
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=virtual_packages)
    await rattler.install(records, prefix, show_progress=False)


def _get_cache_directory(name: str) -> Path:
    directory = platformdirs.user_cache_path("juggler") / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory
