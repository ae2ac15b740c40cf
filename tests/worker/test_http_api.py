import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from tests.support.plain_searches import DEFINITION, make_search, wait_for_record
from tests.support.services import read_topic, run_juggler

MSGPACK = {"Content-Type": "application/msgpack"}


def test_explained_search_has_its_terms(shared_worker):
    explained = json.loads(shared_worker.request("/rank?explain=true", make_search())[1])
    assert explained["terms"] == [{"score": 2.0}, {"score": 1.0}]


def test_search_is_journaled_unless_journal_is_false_or_it_is_explained(shared_worker):
    expected = {"?journal=false": False, "?explain=true": False, "?explain=true&journal=true": True, "?journal=1": True}
    for query in (*expected, ""):
        assert shared_worker.request(f"/rank{query}", make_search(f"http{query}"))[0] == 200
    wait_for_record(shared_worker.settings, shared_worker.settings.topics.served, "http")
    lines = run_juggler(shared_worker.variables, "tail", "served", "--no-follow").stdout.splitlines()
    arms = {record["search_id"]: record["arm"] for record in map(json.loads, lines)}
    assert {query: f"http{query}" in arms for query in expected} == expected
    assert arms["http"] == "default"
    assert shared_worker.request("/rank?journal=flase", make_search())[0] == 400


def test_msgpack_request_gets_msgpack_response(shared_worker):
    _, body = shared_worker.request("/rank", msgpack.packb(make_search()), MSGPACK)
    assert msgpack.unpackb(body)["items"] == ["high", "low"]


@pytest.mark.parametrize("codec", ["json", "msgpack"])
def test_list_of_searches_gets_rankings_in_order_with_an_error_for_each_invalid_one(shared_worker, codec):
    searches = [make_search("first"), {"items": []}, make_search("last", {"id": "a", "score": float("nan")})]
    if codec == "json":
        status, body = shared_worker.request("/rank", b" \n" + json.dumps(searches).encode())
    else:
        status, body = shared_worker.request("/rank", msgpack.packb(searches), MSGPACK)
    first, invalid, last = json.loads(body) if codec == "json" else msgpack.unpackb(body)
    assert (status, first["items"], last["items"]) == (200, ["high", "low"], ["a"])
    assert "search_id" in invalid["error"]


def test_empty_malformed_and_overlong_lists(shared_worker):
    assert shared_worker.request("/rank", []) == (200, b"[]")
    assert shared_worker.request("/rank", b"[{")[0] == 400
    assert shared_worker.request("/rank", b"[" * 200_000)[0] == 400
    status, body = shared_worker.request("/rank", [make_search()] * 1001)
    assert (status, "1,000" in json.loads(body)["error"]) == (413, True)


def test_each_concurrent_caller_gets_its_own_response(shared_worker):
    def post_search(number):
        search = make_search(f"caller-{number}", {"id": number}) if number % 7 else {"items": []}
        status, body = shared_worker.request("/rank?explain=true" if number % 3 else "/rank", search)
        return json.loads(body)["items"] if status == 200 else status

    with ThreadPoolExecutor(16) as executor:
        results = list(executor.map(post_search, range(200)))
    assert results == [[str(number)] if number % 7 else 400 for number in range(200)]


def test_request_past_size_limit_is_refused_before_it_is_sent(shared_worker):
    status, body = shared_worker.request("/rank", b"", {"Content-Length": str(10**12)})
    assert (status, "8,000,000" in json.loads(body)["error"]) == (413, True)
    compressed = gzip.compress(b" " * 100_000_000, 1)
    assert shared_worker.request("/rank", compressed, {"Content-Encoding": "gzip"})[0] == 413


def test_foreign_host_and_origin_are_refused(shared_worker):
    assert shared_worker.request("/status", headers={"Host": "rebound.example"})[0] == 403
    assert shared_worker.request("/retrain", b"", {"Origin": "https://other.example"})[0] == 403
    assert shared_worker.request("/retrain", b"", {"Origin": shared_worker.url})[0] == 202
    control_records = read_topic(shared_worker.settings, shared_worker.settings.topics.control)
    assert json.loads(control_records[-1].value()) == {"action": "retrain"}


def test_unknown_path_and_method_get_json_errors(shared_worker):
    for path, expected_status in (("/missing", 404), ("/rank", 405)):
        status, body = shared_worker.request(path)
        assert (status, list(json.loads(body))) == (expected_status, ["error"])


def test_port_in_use_gives_one_error_message(variables):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_juggler(variables, "worker", DEFINITION, "--http", f"127.0.0.1:{listener.getsockname()[1]}")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot serve HTTP")
