"""A Redis Cluster, and a primary and replica under a Sentinel, on loopback."""

from contextlib import contextmanager

import redis

from stream_app.local.processes import find_free_port
from stream_app.local.services import Redis
from tests.support.services import wait_until

SLOT_COUNT = 16384
PRIMARY_NAME = "juggler"


def connect(node, **options):
    return redis.Redis("127.0.0.1", node.port, protocol=2, decode_responses=True, retry=None, **options)


def get_role(node, **options):
    with connect(node, **options) as client:
        return client.role()[0]


def is_replica_in_sync(node, **options):
    with connect(node, **options) as client:
        return client.info("replication").get("master_link_status") == "up"


class RedisCluster:
    """Three primaries, of which `primary_count` have slots. `options` are more arguments for every redis-server."""

    def __init__(self, group, *options, has_replicas=True, primary_count=3):
        options += ("--cluster-enabled", "yes", "--cluster-node-timeout", "2000", "--repl-diskless-sync-delay", "0")
        bus_ports = [find_free_port() for _ in range(6 if has_replicas else 3)]
        self.nodes = [Redis(group, *options, "--cluster-port", str(port)) for port in bus_ports]
        for node in self.nodes:
            node.start()
        clients = [connect(node) for node in self.nodes]
        for index, client in enumerate(clients):
            if index < primary_count:
                client.execute_command(
                    "CLUSTER",
                    "ADDSLOTSRANGE",
                    index * SLOT_COUNT // primary_count,
                    (index + 1) * SLOT_COUNT // primary_count - 1,
                )
            client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for client in clients:
            for node, bus_port in zip(self.nodes, bus_ports, strict=True):
                client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)
        node_ids = [client.execute_command("CLUSTER", "MYID") for client in clients]
        wait_until(
            lambda: all(
                node_id in client.execute_command("CLUSTER", "NODES") for client in clients for node_id in node_ids
            )
        )
        for primary_id, replica in zip(node_ids, clients[3:], strict=False):
            replica.execute_command("CLUSTER", "REPLICATE", primary_id)
        self.wait_until_healthy()

    def wait_until_healthy(self):
        """Wait until every node serves, and knows every replica, without which it would refuse a failover."""

        def is_healthy(node):
            with connect(node) as client:
                state, nodes = (client.execute_command("CLUSTER", name) for name in ("INFO", "NODES"))
            is_synced = get_role(node) == "master" or is_replica_in_sync(node)
            return "cluster_state:ok" in state and nodes.count("slave") == len(self.nodes) - 3 and is_synced

        def are_all_healthy():
            try:
                return all(map(is_healthy, self.nodes))
            except redis.ConnectionError:  # also while a node loads its data
                return False

        wait_until(are_all_healthy, 300)  # a restarted node replays its append-only file, and then syncs in full

    def find_primary(self, key):
        with redis.RedisCluster.from_url(self.nodes[0].url, protocol=2) as client:
            port = client.get_node_from_key(key).port
        return next(node for node in self.nodes if node.port == port)


@contextmanager
def migrate_slot(key, source_node, target_node):
    """Move the slot of `key`. Inside the block, half of its keys have moved."""
    source, target = connect(source_node), connect(target_node)
    slot = source.execute_command("CLUSTER", "KEYSLOT", key)
    source_id, target_id = (client.execute_command("CLUSTER", "MYID") for client in (source, target))

    def move_keys(count):
        keys = source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, count)
        source.migrate("127.0.0.1", target_node.port, keys, 0, 10_000)

    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    move_keys(source.execute_command("CLUSTER", "COUNTKEYSINSLOT", slot) // 2)
    yield
    move_keys(1_000_000)
    for client in (target, source):
        client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)


def start_sentinel(group, primary, password, sentinel_password):
    """Return a Sentinel that monitors `primary` as `PRIMARY_NAME`, once it knows a replica."""
    sentinel = Redis(group)
    config_path = sentinel.directory / "sentinel.conf"
    config_path.write_text(
        f"bind 127.0.0.1\nport {sentinel.port}\ndir {sentinel.directory}\nrequirepass {sentinel_password}\n"
        f"sentinel monitor {PRIMARY_NAME} 127.0.0.1 {primary.port} 1\nsentinel auth-pass {PRIMARY_NAME} {password}\n"
        f"sentinel down-after-milliseconds {PRIMARY_NAME} 2000\nsentinel failover-timeout {PRIMARY_NAME} 5000\n"
    )
    sentinel.command = [sentinel.command[0], str(config_path), "--sentinel"]
    sentinel.start()
    with connect(sentinel, password=sentinel_password) as client:
        wait_until(
            lambda: [
                replica for replica in client.sentinel_slaves(PRIMARY_NAME) if replica["master-link-status"] == "ok"
            ]
        )
    return sentinel
