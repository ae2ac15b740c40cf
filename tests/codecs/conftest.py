import pytest

from tests.support.http_servers import SchemaRegistryServer


@pytest.fixture
def registry():
    with SchemaRegistryServer() as server:
        yield server
