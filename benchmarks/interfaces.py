"""Each command and the Python API, on a small and a large log: `python -m benchmarks.interfaces`."""

import resource
import subprocess
import sys
import tempfile
import time

import click

from benchmarks.harness import Workload, build_settings, get_peak_megabytes, open_bench
from stream_app.datasets.log_writer import write_log
from stream_app.messages.message_builder import build_search_messages
from stream_app.ranking.ranker import Ranker
from tests.support.services import build_environment

WORKLOAD = Workload()
FILE_FORMATS = ("csv", "parquet", "jsonl")


def measure_command(label, *arguments, **variables):
    """Run `juggler` with `arguments` and the settings `variables`, and print its time and memory with start-up."""
    cpu_before, started, peak = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic(), 0
    command, environment = [sys.executable, "-m", "stream_app", *arguments], build_environment(**variables)
    with tempfile.TemporaryFile() as errors:  # a pipe that nobody reads would block the command
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=errors)
        while process.poll() is None:
            peak = max(peak, get_peak_megabytes(process))
            time.sleep(0.02)
        errors.seek(0)
        assert process.returncode == 0, errors.read().decode()
    seconds = time.monotonic() - started
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
    print(f"{label:<36}{seconds:7.2f} s, {cpu_seconds:6.2f} CPU s, {peak:6,.0f} MB", flush=True)


def measure_commands(bench, search_count):
    directory, log = bench.group.directory, WORKLOAD.create_marketplace().generate_log(search_count)
    definition_path, model_path = WORKLOAD.save_files(directory)
    for file_format in FILE_FORMATS:
        path = directory / f"log.{file_format}"
        write_log(WORKLOAD.definition, log, path)
        label = f"rank, {search_count:,}, {file_format} of {path.stat().st_size / 1e6:,.0f} MB"
        measure_command(label, "rank", model_path, path)
    inputs, variables = (definition_path, directory / "log.parquet"), bench.create_installation(WORKLOAD)
    measure_command(f"init, {search_count:,}", "init", inputs[1])
    measure_command(f"validate, {search_count:,}", "validate", *inputs)
    measure_command(f"train, {search_count:,}", "train", *inputs, "--out", directory / "trained.model")
    report_options = "--policy", WORKLOAD.definition.policy, "--out", directory / "report.html"
    measure_command(f"evaluate, {search_count:,}", "evaluate", *inputs, *report_options)
    measure_command(f"replay, {search_count:,}", "replay", *inputs, **variables)
    bench.delete_topics(*build_settings(variables).topics)


def measure_python_api():
    ranker = Ranker(WORKLOAD.definition, WORKLOAD.get_model())
    batch = WORKLOAD.create_marketplace().generate_searches(10_000).batch
    searches = list(build_search_messages(WORKLOAD.definition, batch))
    ranker.warm_up()
    for label, arguments in (("one at a time", searches), ("10,000 at once", [searches])):
        started = time.process_time()
        for argument in arguments:
            ranker.rank(argument)
        print(f"Ranker.rank, {label:<23}{(time.process_time() - started) / len(searches) * 1e6:7.1f} µs per search")


@click.command()
@click.option("--large", default=100_000, show_default=True, help="Searches in the large log.")
def main(large):
    with open_bench() as bench:
        measure_python_api()
        measure_command("--help", "--help")
        for search_count in sorted({1000, large}):
            measure_commands(bench, search_count)


if __name__ == "__main__":
    main()
