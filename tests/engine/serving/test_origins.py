import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from branchwise.engine.serving.config import ServeConfig
from branchwise.engine.serving.origins import OriginGuard


@pytest.mark.parametrize(
    ("host", "origin", "on_loopback", "in_public"),
    [
        ("127.0.0.1:8000", None, True, True),
        ("LOCALHOST", "http://localhost:3000", True, True),
        ("[::1]:8000", "http://[::1]:8000", True, True),
        ("llm.team.example", "https://app.team.example", True, True),
        ("192.0.2.7:8000", "http://192.0.2.7:8000", False, True),
        ("gateway:8000", None, False, True),
        ("page.example:8000", None, False, False),
        ("page.example:8000", "http://page.example:8000", False, False),
        ("localhost.page.example", None, False, False),
        ("127.0.0.1.page.example", None, False, False),
        ("[::1", None, False, False),
        ("localhost:8000", "https://page.example", False, False),
        ("localhost:8000", "http://192.0.2.9", False, False),
        ("localhost:8000", "null", False, False),
    ],
)
def test_a_gateway_with_no_key_takes_no_foreign_host_or_origin(host, origin, on_loopback, in_public):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    for is_public, taken in {False: on_loopback, True: in_public}.items():
        config = ServeConfig("127.0.0.1", 8000, is_public, 1, 1, 1, {}, allowed_hosts=("*.team.example",))
        client = TestClient(OriginGuard(Response(), lambda config=config: config, is_public))
        assert client.get("/", headers=headers).status_code == (200 if taken else 403)
