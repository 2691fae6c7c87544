"""A real gateway with no key, in front of a mock server: whom it lets in, and what it tells them of a failure."""

import pytest

from support.mock_server import mock_server
from support.models import tiny_tokenizer
from support.servers import chat, serving

pytestmark = pytest.mark.process

OWN = """
from branchwise.engine import Verifier

class Own(Verifier):
    async def score(self, node):
        if "fail" in node.root.text:
            raise OSError("No access to /internal/rules")
        return 0.5
"""


@pytest.fixture(scope="module")
def mock(tiny):
    with mock_server(tiny_tokenizer(), tiny, ["It is\n4"], "sglang") as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny, mock):
    (folder := tmp_path_factory.mktemp("outside")).joinpath("own.py").write_text(OWN)
    overrides = f"model.url={mock.url}", "model.retry_seconds=0.2", "verifier._target_=own.Own"
    with serving(folder, tiny, *overrides, BRANCHWISE_API_KEY="") as running:
        yield running


@pytest.mark.parametrize("headers", [{"Host": "page.example"}, {"Origin": "https://page.example"}])
def test_no_route_takes_a_foreign_host_or_origin(server, headers):
    for path in ("/v1/models", "/metrics", "/health", "/openapi.json"):
        assert [server.http.get(path, headers=each).status_code for each in ({}, headers)] == [200, 403]
    assert server.http.post("/v1/chat/completions", json=chat(), headers=headers).status_code == 403


@pytest.mark.parametrize("change", [{"key": "new"}, {"name": "swapped"}, {"truncations": 999}, {"failures": 999}])
def test_a_failing_server_is_a_502_that_says_nothing_of_it(server, mock, monkeypatch, change):
    with monkeypatch.context() as patch:
        for name, value in change.items():
            patch.setattr(mock, name, value)
        for route, body in {"chat/completions": chat(), "completions": {"prompt": "2 + 2 ="}}.items():
            whole = server.post(body, route)
            assert (whole.status_code, whole.json()["error"]["code"]) == (502, "bad_gateway")
            for word in ("127.0.0.1", "BRANCHWISE", "swapped", "model.", "Busy"):
                assert word not in whole.text
            early, late = (server.post(body | {"stream": True, "strategy": s}, route) for s in ("greedy", "best_of_n"))
            assert (early.status_code, early.json()) == (502, whole.json())
            assert late.text.endswith(f"data: {whole.text}\n\ndata: [DONE]\n\n")
    assert server.post(chat()).json()["choices"][0]["message"]["content"] == "It is\n4"


def test_a_schema_goes_to_the_servers_chat_api(server, mock, monkeypatch):
    monkeypatch.setattr(mock, "solutions", ['{"n": 4}'])
    reply = server.post(chat(response_format={"type": "json_object"})).json()
    assert reply["choices"][0]["message"]["content"] == '{"n": 4}'
    assert "response_format" in mock.bodies[-1]


def test_a_failure_of_the_operators_own_code_is_a_500_that_says_nothing_of_it(server):
    reply = server.post(chat("Please fail."))
    assert (reply.status_code, "internal" in reply.text) == (500, False)
