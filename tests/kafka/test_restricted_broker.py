"""One broker with what companies turn on: TLS, SASL, access lists, quotas and a request limit of 1 MB."""

import asyncio
import base64
import dataclasses
import json
import os
import socket
import time
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from stream_app.client.preflight import check_kafka
from stream_app.config.settings import Settings
from stream_app.kafka import admin, clients, tokens
from stream_app.kafka.control_messages import ControlMessage, send_control_message
from stream_app.kafka.producer import BatchProducer
from stream_app.local.processes import ProcessGroup, find_free_port
from stream_app.local.services import Kafka
from tests.support.certificates import make_certificates
from tests.support.consumers import create_collector, run_app, wait_until_async
from tests.support.http_servers import TokenServer
from tests.support.plain_searches import DEFINITION, make_search
from tests.support.quotas import set_client_quota
from tests.support.services import produce_messages, read_topic, run_juggler, wait_until

PASSWORD = "hunter2-kafka"


@pytest.fixture(scope="module")
def cluster():
    """A broker with a listener of each kind. `alice` may do anything, and `bob` nothing."""
    with ProcessGroup() as group, TokenServer("alice", PASSWORD, lifetime=600) as token_server:
        files, broker = make_certificates(group.directory), Kafka(group)
        keystore = group.directory / "keystore.pem"
        keystore.write_bytes(Path(files.key).read_bytes() + Path(files.cert).read_bytes())
        addresses = {protocol: f"127.0.0.1:{find_free_port()}" for protocol in ("SSL", "SASL_SSL", "SASL_PLAINTEXT")}
        listeners = addresses | {"PLAINTEXT": broker.address, "CONTROLLER": broker.controller}
        modules = "org.apache.kafka.common.security"
        users = f'user_alice="{PASSWORD}" user_bob="{PASSWORD}"'
        jaas_configs = {
            "oauthbearer": f"{modules}.oauthbearer.OAuthBearerLoginModule required;",
            "plain": f"{modules}.plain.PlainLoginModule required {users};",
            "scram-sha-256": f"{modules}.scram.ScramLoginModule required;",
            "scram-sha-512": f"{modules}.scram.ScramLoginModule required;",
        }
        properties = {
            "listeners": ",".join(f"{name}://{address}" for name, address in listeners.items()),
            "listener.security.protocol.map": ",".join(
                f"{name}:{name.replace('CONTROLLER', 'PLAINTEXT')}" for name in listeners
            ),
            "sasl.enabled.mechanisms": ",".join(jaas_configs).upper(),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": files.ca,
            "ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:^.*$/alice/",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:alice;User:ANONYMOUS",
            "connections.max.reauth.ms": 3_600_000,  # the broker then closes a connection when its token expires
            "socket.request.max.bytes": 2**20,
        }
        for listener in ("sasl_ssl", "sasl_plaintext"):
            properties |= {
                f"listener.name.{listener}.{name}.sasl.jaas.config": text for name, text in jaas_configs.items()
            }
        broker.configure(properties)
        broker.start()
        admin_client = AdminClient({"bootstrap.servers": broker.address})
        for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
            user = UserScramCredentialUpsertion("alice", ScramCredentialInfo(mechanism, 4096), PASSWORD.encode())
            admin_client.alter_user_scram_credentials([user])["alice"].result(30)
        credentials = {"kafka_username": "alice", "kafka_password": PASSWORD}
        trust = {"kafka_ca": files.ca}
        sasl = {"kafka": addresses["SASL_SSL"], **trust, **credentials}
        logins = {
            "mutual TLS": {
                "kafka": addresses["SSL"],
                **trust,
                "kafka_cert": files.cert,
                "kafka_key": files.key,
            },
            "PLAIN": sasl,
            "SCRAM-SHA-256": sasl | {"kafka_mechanism": "scram-sha-256"},
            "SCRAM-SHA-512": sasl | {"kafka_mechanism": "SCRAM-SHA-512"},
            "OAUTHBEARER": sasl | {"kafka_mechanism": "OAUTHBEARER", "kafka_token_url": token_server.url},
            "SASL in the clear": {"kafka": addresses["SASL_PLAINTEXT"], "kafka_tls": "false", **credentials},
        }
        yield SimpleNamespace(
            logins=logins, address=broker.address, admin_client=admin_client, token_server=token_server
        )


@pytest.mark.parametrize(
    "login", ["mutual TLS", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "SASL in the clear"]
)
def test_each_login_can_create_produce_and_consume(cluster, login):
    settings, received = Settings.load({}, prefix=login.replace(" ", "-"), **cluster.logins[login]), []

    async def run_scenario():
        await send_control_message(settings, ControlMessage("retrain"), create_topic=True)
        async with run_app(settings, create_collector(received), [settings.topics.control]):
            await wait_until_async(lambda: received)

    clients.run_coroutine(run_scenario())
    assert received == [b'{"action":"retrain"}']


@pytest.mark.parametrize(
    ("login", "override", "message"),
    [
        ("PLAIN", {"kafka_password": "hunter2-headers"}, "refused the login"),
        ("SCRAM-SHA-512", {"kafka_password": "hunter2-headers"}, "refused the login"),
        ("PLAIN", {"kafka_ca": ""}, "certificate that is not trusted"),
        ("PLAIN", {"kafka_tls": "false"}, "does not answer over SASL_PLAINTEXT"),
        ("SASL in the clear", {"kafka_tls": ""}, "does not answer over SASL_SSL"),
        ("mutual TLS", {"kafka_cert": "", "kafka_key": ""}, "does not answer over SSL"),
        ("PLAIN", {"kafka_ca": str(DEFINITION)}, "must be unencrypted PEM files"),
        ("PLAIN", {"kafka_username": "bob"}, "grant access to them: juggler.control"),
        ("OAUTHBEARER", {"kafka_password": "hunter2-wrong"}, "responded with HTTP 401"),
    ],
)
def test_wrong_login_gives_its_cause(cluster, login, override, message):
    settings = Settings.load({}, **cluster.logins[login] | override)
    with pytest.raises(clients.KafkaError, match=message) as raised:
        clients.run_coroutine(admin.ensure_topics(settings, [settings.topics.control]))
    assert "hunter2" not in str(raised.value)


def test_token_file_is_read_for_each_connection(cluster, tmp_path):
    token_path = tmp_path / "token"
    token_path.write_text("not.a.jwt\n")
    settings = Settings.load({}, **cluster.logins["OAUTHBEARER"], kafka_token_file=str(token_path))
    with pytest.raises(clients.KafkaError, match="refused the login"):
        clients.run_coroutine(admin.topic_exists(settings, "absent"))
    token_path.write_text(cluster.token_server.issue_token("kafka") + "\n")
    assert not clients.run_coroutine(admin.topic_exists(settings, "absent"))


def test_worker_ranks_through_token_expiry(cluster, settings, start_worker):
    plaintext_settings, search_count = dataclasses.replace(settings, kafka=cluster.address), 0
    with TokenServer("alice", PASSWORD, lifetime=5) as token_server:
        login = cluster.logins["OAUTHBEARER"] | {"kafka_token_url": token_server.url, "kafka_token_scope": "kafka"}
        worker = start_worker(DEFINITION, "--role", "rank", **login)
        deadline = token_server.expiry_times[-1] + token_server.lifetime + 1  # two expiries, with the worker running
        while time.time() < deadline:
            search_count += 1
            produce_messages(plaintext_settings, settings.topics.searches, [make_search()], key=b"%d" % search_count)
            read_topic(plaintext_settings, settings.topics.ranked, search_count, 60)
        wait_until(
            lambda: len({m.key() for m in read_topic(plaintext_settings, settings.topics.ranked)}) == search_count
        )
        assert len(token_server.expiry_times) >= 3
        assert worker.request("/health")[0] == 200
    assert "hunter2" not in worker.log_path.read_text()


def test_valid_token_is_reused_while_its_endpoint_is_down(monkeypatch):
    monkeypatch.setattr(tokens, "_REFRESH_FRACTION", 0)
    with TokenServer("alice", PASSWORD, lifetime=600) as server:
        login = {"kafka_username": "alice", "kafka_password": PASSWORD, "kafka_token_url": server.url}
        provider = tokens.TokenProvider(Settings(kafka_mechanism="OAUTHBEARER", **login))
        first, second = (asyncio.run(provider.token()) for _ in range(2))
        server.is_down = True
        assert first != second == asyncio.run(provider.token())


def test_msk_token_is_signed_for_region_of_brokers_and_sent_to_broker(cluster, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {"ACCESS_KEY_ID": "MADEUPKEYID", "SECRET_ACCESS_KEY": "made-up", "EC2_METADATA_DISABLED": "true"}
    for name, value in (variables | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    settings = Settings(kafka="b-1.example.c2.kafka.eu-west-3.amazonaws.com:9098", kafka_mechanism="AWS_MSK_IAM")
    token = asyncio.run(tokens.TokenProvider(settings).token())  # signing makes no request
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    key_id, _, region, *_ = query["X-Amz-Credential"][0].split("/")
    assert (key_id, region) == ("MADEUPKEYID", "eu-west-3")

    login = {name: cluster.logins["PLAIN"][name] for name in ("kafka", "kafka_ca")}
    local_settings = dataclasses.replace(settings, **login, kafka_aws_region="eu-west-3")
    with pytest.raises(clients.KafkaError, match=r"refused the login.*IAM policy"):  # only MSK can validate it
        clients.run_coroutine(admin.topic_exists(local_settings, "absent"))


def test_requests_shrink_to_broker_limit_and_only_oversized_record_is_rejected(cluster, settings):
    settings, topic, rejected_keys = dataclasses.replace(settings, kafka=cluster.address), settings.topics.ranked, []
    pending = {(topic, number): [(b"%d" % index, bytes(5000), (), None) for index in range(300)] for number in range(4)}
    pending[topic, 2].insert(100, (b"oversized", bytes(1_500_000), (), None))

    def on_rejected(topic, record, cause):
        rejected_keys.append(record[0])
        return {}

    async def run_scenario():
        await admin.ensure_topics(settings, [topic])
        async with aclosing(BatchProducer(settings, on_rejected)) as producer:
            await producer.deliver(pending)
            assert producer.failures > 0

    clients.run_coroutine(run_scenario())
    assert rejected_keys == [b"oversized"]
    messages = read_topic(settings, topic)
    for number in range(4):
        assert [int(message.key()) for message in messages if message.partition() == number] == list(range(300))


def test_quota_is_reported_and_is_neither_outage_nor_stall(cluster, settings):
    settings, received = dataclasses.replace(settings, kafka=cluster.address, kafka_client_id="throttled"), []
    clients.run_coroutine(admin.ensure_topics(settings))
    for number in range(4):
        produce_messages(
            settings, settings.topics.searches, [bytes(5000)] * 250, partition=number, **{"batch.size": 100_000}
        )
    clients.run_coroutine(set_client_quota(settings, "throttled", "consumer_byte_rate", 300_000))

    async def run_scenario():
        async with run_app(settings, create_collector(received)) as consumer:
            async with asyncio.timeout(120):
                while len(received) < 1000:
                    assert consumer.ready
                    assert not consumer.stalled
                    await asyncio.sleep(0.05)
            assert [problem.code for problem in consumer.problems] == ["kafka_throttled"]
            assert not consumer.counters

    clients.run_coroutine(run_scenario())
    assert len(received) == 1000


def test_check_names_each_missing_permission_and_writes_nothing(cluster, settings):
    owner_settings, topics = dataclasses.replace(settings, kafka=cluster.address), settings.topics
    clients.run_coroutine(
        admin.ensure_topics(owner_settings, set(admin.list_default_topics(settings)) - {topics.served})
    )
    bob_settings = Settings.load({}, prefix=settings.prefix, **cluster.logins["PLAIN"] | {"kafka_username": "bob"})

    def allow(resource_type, name, operation, pattern=ResourcePatternType.LITERAL):
        binding = AclBinding(resource_type, name, pattern, "User:bob", "*", operation, AclPermissionType.ALLOW)
        cluster.admin_client.create_acls([binding])[binding].result(30)

    def list_errors():
        return [
            result.message for result in clients.run_coroutine(check_kafka(bob_settings, None)) if result.level != "ok"
        ]

    allow(ResourceType.TOPIC, settings.prefix, AclOperation.READ, ResourcePatternType.PREFIXED)
    allow(ResourceType.GROUP, settings.get_group_id("rank"), AclOperation.READ)
    for topic in (topics.served, topics.control, topics.dead_letters):
        allow(ResourceType.TOPIC, topic, AclOperation.WRITE)
    wait_until(lambda: len(list_errors()) == 3)
    creation, write, group = list_errors()
    assert f"Create {topics.served} (partitions=4" in creation
    assert f"{topics.ranked} is denied. Grant write" in write
    assert settings.get_group_id("journal") in group

    allow(ResourceType.TOPIC, topics.served, AclOperation.CREATE)
    allow(ResourceType.TOPIC, topics.ranked, AclOperation.WRITE)
    allow(ResourceType.GROUP, settings.get_group_id("journal"), AclOperation.READ)
    wait_until(lambda: not list_errors())
    assert not clients.run_coroutine(admin.topic_exists(owner_settings, topics.served))
    assert read_topic(owner_settings, topics.ranked) == []


def test_worker_exits_with_one_message_when_kafka_is_unreachable(variables):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        result = run_juggler(variables | {"kafka": address}, "worker", DEFINITION)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"Error: Kafka at {address} does not answer")


def test_secured_worker_ranks_requires_token_and_logs_no_secret(cluster, settings, start_worker):
    wrong_redis = settings.redis.replace("//", "//nobody:hunter2-redis@")
    worker = start_worker(DEFINITION, **cluster.logins["SCRAM-SHA-512"], token="hunter2-token", redis=wrong_redis)
    plaintext_settings = Settings(kafka=cluster.address, prefix=settings.prefix)
    produce_messages(plaintext_settings, settings.topics.searches, [make_search()])
    assert json.loads(read_topic(plaintext_settings, settings.topics.ranked, 1)[0].value())["items"] == ["high", "low"]

    bearer = {"Authorization": "Bearer hunter2-token"}
    browser = {"Authorization": "Basic " + base64.b64encode(b"anyone:hunter2-token").decode()}
    responses = [worker.request(path) for path in ("/health", "/ready", "/metrics")]
    for path, body in (("/", None), ("/status", None), ("/rank", make_search()), ("/retrain", b"")):
        for headers in ({}, {"Authorization": "Bearer hunter2"}, {"Authorization": "Basic \xff"}):
            assert worker.request(path, body, headers)[0] == 401
        responses += [worker.request(path, body, bearer), worker.request(path, body, browser)]
    assert {status for status, _ in responses} == {200, 202}
    with socket.create_connection(("127.0.0.1", int(worker.url.rpartition(":")[2]))) as malformed:
        malformed.sendall(b"GET / HTTP/1.1\r\nAuthorization : Bearer hunter2-token\r\n\r\n")
        assert b" 400 " in malformed.recv(100)
    wait_until(lambda: "refused the login" in worker.log_path.read_text())
    assert worker.stop() == 0
    assert "hunter2" not in worker.log_path.read_text() + str(responses)


def test_only_probes_are_served_beyond_loopback_without_token(start_worker):
    port = find_free_port()
    worker = start_worker(DEFINITION, "--role", "rank", http=f"0.0.0.0:{port}", wait=False)
    worker.url = f"http://127.0.0.1:{port}"
    worker.wait_ready()
    assert [worker.request(path)[0] for path in ("/health", "/metrics", "/", "/status")] == [
        200,
        200,
        403,
        403,
    ]
    assert [worker.request(path, make_search())[0] for path in ("/rank", "/retrain")] == [403, 403]
