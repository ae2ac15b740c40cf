"""Brokers that move or fail, on clusters of the tests' own."""

from aiokafka import TopicPartition

from stream_app.config.settings import Settings
from stream_app.kafka import admin, aiokafka_compat, clients
from stream_app.local.processes import find_free_port
from stream_app.local.services import Kafka
from tests.support.services import Worker, produce_messages, read_topic, run_juggler, wait_until


def test_worker_falls_back_to_bootstrap_servers(group, variables):
    broker, later_address = Kafka(group), f"127.0.0.1:{find_free_port()}"
    broker.configure()
    broker.start()
    variables |= {"kafka": f"{broker.address},{later_address}"}
    settings = Settings.load({}, **{name: str(value) for name, value in variables.items()})
    worker = Worker(group, "hotels", "--role", "rank", **variables).wait_ready()
    produce_messages(settings, settings.topics.searches, [{"search_id": "before", "items": []}], partition=0)
    read_topic(settings, settings.topics.ranked, 1)

    broker.process.terminate()
    broker.process.wait()
    properties_path = broker.directory / "server.properties"
    properties_path.write_text(properties_path.read_text().replace(broker.address, later_address))
    broker.start()
    produce_messages(settings, settings.topics.searches, [{"search_id": "after", "items": []}], partition=0)
    wait_until(lambda: b"after" in [message.key() for message in read_topic(settings, settings.topics.ranked)], 40)
    assert run_juggler(variables, "traffic", "off").returncode == 0
    wait_until(lambda: worker.get_status()["worker"]["traffic"] == "off")


def test_error_from_moved_coordinator_is_not_read_as_missing_offsets(group):
    brokers = [Kafka(group), Kafka(group)]
    for broker in brokers:
        broker.configure({}, brokers)
        broker.launch()
    for broker in brokers:
        broker.wait()
    settings = Settings.load({}, kafka=brokers[0].address)
    partition = TopicPartition(settings.topics.searches, 0)

    async def run_scenario():
        await admin.ensure_topics(settings)
        async with clients.open_consumer(settings, group_id="group") as consumer:
            consumer.assign([partition])
            await consumer.commit({partition: 7})
            consumer._coordinator.coordinator_id ^= 1  # as if the coordinator had moved
            return await aiokafka_compat.fetch_committed_offsets(consumer, [partition])

    assert clients.run_coroutine(run_scenario()) == {partition: 7}
