import uuid

import pytest

from stream_app.config.settings import Settings
from stream_app.local.processes import ProcessGroup
from tests.support.plain_searches import DEFINITION
from tests.support.services import Worker


@pytest.fixture(scope="package")
def shared_worker(services):
    """One rank worker for the tests that leave it unchanged. It has the attributes `variables` and `settings`."""
    with ProcessGroup() as group:
        prefix = f"shared-{uuid.uuid4().hex[:8]}"
        variables = {"kafka": services.kafka.address, "redis": services.redis.url, "prefix": prefix}
        variables["state_dir"] = group.directory
        worker = Worker(group, DEFINITION, "--role", "rank", **variables)
        worker.variables, worker.settings = variables, Settings(**variables)
        yield worker.wait_ready()
