import pytest

from stream_app.kafka import admin, clients


@pytest.fixture
def topic(settings):
    """The searches topic, with four empty partitions."""
    clients.run_coroutine(admin.ensure_topics(settings, [settings.topics.searches]))
    return settings.topics.searches
