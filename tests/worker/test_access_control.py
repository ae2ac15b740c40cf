import base64

import pytest
from aiohttp.test_utils import make_mocked_request

from stream_app.config.settings import Settings
from stream_app.worker.access_control import AccessControl

BASIC_CREDENTIALS = base64.b64encode(b"anyone:secret").decode()


@pytest.mark.parametrize(
    ("listener", "token", "headers", "expected"),
    [
        ("127.0.0.1:1", "", {"Host": "localhost:1"}, True),
        ("[::1]:1", "", {"Host": "[::1]:1"}, True),
        ("127.0.0.1:1", "", {"Host": "rebound.example"}, False),
        ("127.0.0.1:1", "", {"Host": "[malformed"}, False),
        ("0.0.0.0:1", "", {"Host": "localhost:1"}, False),
        ("0.0.0.0:1", "secret", {}, False),
        ("0.0.0.0:1", "secret", {"Authorization": "Bearer secrets"}, False),
        ("0.0.0.0:1", "secret", {"Authorization": "Bearer secret"}, True),
        ("0.0.0.0:1", "secret", {"Authorization": f"Basic {BASIC_CREDENTIALS}"}, True),
        ("127.0.0.1:1", "secret", {"Host": "localhost:1"}, False),
    ],
)
def test_request_needs_the_token_or_loopback(listener, token, headers, expected):
    access = AccessControl(Settings.load({}, http=listener, token=token))
    assert access.is_authorized(make_mocked_request("GET", "/status", headers)) == expected
