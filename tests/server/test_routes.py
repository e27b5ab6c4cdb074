"""These tests cover the routes that editors and front ends use, and CORS."""

import json
from contextlib import closing

import openai
import pytest

from ntx_gds.errors import NtxError
from ntx_gds.protocol.llama_cpp.tokens import MAX_TOKENS
from ntx_gds.protocol.responder import ENDPOINTS
from ntx_gds.server.cors import parse_origin
from tests.support.llama_server import llama_server
from tests.support.server import CHAT, JSON, Server, user

PAGE = "http://localhost:3000"
TEXT = "<|im_start|>Blåbær 🙂\n  tests"


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("server")
    with closing(Server(folder, tiny, "-c", 512, "--cors-origin", f"{PAGE}/")) as server:
        yield server


@pytest.fixture(scope="module")
def oracle(tiny):
    with llama_server(tiny, "-c", 512, "-np", 1) as send:
        yield send


def post(server, path, body):
    status, text = server.request("POST", path, json.dumps(body), JSON)
    return status, json.loads(text)


def get(server, path):
    status, text = server.request("GET", path)
    assert status == 200
    return json.loads(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": TEXT}),
        ("/tokenize", {"content": ""}),
        ("/tokenize", {"content": "Hi", "add_special": True}),
        ("/tokenize", {"content": TEXT, "parse_special": False}),
        ("/tokenize", {"content": TEXT, "with_pieces": True}),
        ("/tokenize", {"content": "longer than the context " * 200}),
        ("/detokenize", {"tokens": []}),
        ("/apply-template", {"messages": user(TEXT)}),
    ],
)
def test_a_route_answers_as_llama_server_does(server, oracle, path, body):
    assert post(server, path, body) == (200, oracle(path, body))


@pytest.mark.slow
def test_detokenize_undoes_tokenize(server, oracle):
    _, tokens = post(server, "/tokenize", {"content": TEXT})
    assert post(server, "/detokenize", tokens) == (200, {"content": TEXT})
    assert oracle("/detokenize", tokens) == {"content": TEXT}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "content is missing"),
        ("/tokenize", {"content": 1}, "content is invalid"),
        ("/tokenize", {"content": "1 " * MAX_TOKENS}, "Send it in parts"),
        ("/detokenize", {"tokens": [-1]}, "token id -1"),
        ("/detokenize", {"tokens": [10**30]}, "Use ids from 0"),
        ("/detokenize", {"tokens": [0] * (MAX_TOKENS + 1)}, "at most"),
        ("/v1/embeddings", {"input": "a"}, "no embeddings"),
        ("/rerank", {"query": "a"}, "no embeddings"),
    ],
    ids=range(8),
)
def test_a_refusal_names_the_cause(server, path, body, cause):
    status, answer = post(server, path, body)
    assert status == 400
    assert cause in answer["error"]["message"]


@pytest.mark.slow
def test_props_agree_with_llama_server_but_name_no_folder(server, oracle, tiny):
    ours = get(server, "/props")
    theirs = oracle("/props")
    assert ours.keys() <= theirs.keys()
    for key in ("chat_template", "bos_token", "eos_token"):
        assert ours[key] == theirs[key]
    assert ours["default_generation_settings"]["n_ctx"] == 512
    assert str(tiny.parent) not in json.dumps(ours)
    assert get(server, "/models")["data"][0]["context_length"] == 512


@pytest.mark.slow
def test_timings_have_llama_servers_fields_and_agree_with_usage(server, oracle):
    # The grammar keeps llama-server from failing on the random model's broken UTF-8.
    body = {"messages": user("Time this."), "max_tokens": 5, "grammar": 'root ::= "a"+'}
    answer = server.chat(body["messages"], max_tokens=5)
    timings = answer.timings
    assert timings.keys() == oracle(CHAT, body)["timings"].keys()
    assert timings["prompt_n"] + timings["cache_n"] == answer.usage.prompt_tokens
    assert timings["predicted_n"] == answer.usage.completion_tokens == 5
    assert min(timings["prompt_ms"], timings["predicted_ms"]) > 0
    assert timings["predicted_per_token_ms"] == pytest.approx(timings["predicted_ms"] / 4, abs=1e-3)

    *earlier, last = server.chat(body["messages"], max_tokens=5, stream=True)
    assert last.timings["predicted_n"] == 5
    assert not any("timings" in chunk.model_extra for chunk in earlier)


@pytest.mark.slow
def test_a_base_url_needs_no_v1(server):
    with openai.OpenAI(base_url=server.origin, api_key="none") as client:
        assert client.models.list().data[0].id == "tiny"
        answer = client.chat.completions.create(model="any", messages=user("Hi"), max_tokens=1)
    assert answer.usage.completion_tokens == 1
    assert get(server, "/v1/health") == {"status": "ok"}


@pytest.mark.slow
def test_an_unknown_route_of_anthropics_api_has_its_error_shape(server):
    status, answer = post(server, "/v1/messages/batches", {})
    assert (status, answer["error"]["type"]) == (404, "not_found_error")


def every_post_path():
    bare_paths = [url.removeprefix("/v1") for url in [*ENDPOINTS, "/v1/embeddings"]]
    return [prefix + path for path in bare_paths for prefix in ("", "/v1")]


@pytest.mark.slow
def test_the_guards_against_pages_and_the_size_limit_cover_every_route(server):
    for path in every_post_path():
        assert server.request("POST", path, "{}", {"content-type": "text/plain"})[0] == 415
        assert server.request("POST", path, "{}", JSON | {"host": "rebound.example"})[0] == 403
    for path in ENDPOINTS:
        assert server.request("POST", path, None, JSON | {"content-length": str(1 << 30)})[0] == 413
    for path in ("/props", "/v1/props", "/models"):
        assert server.request("GET", path, None, {"host": "rebound.example"})[0] == 403


@pytest.mark.slow
def test_the_key_covers_every_route_in_either_header(serve, tiny):
    server = serve(tiny, key="sesame")
    requests = [("POST", path) for path in every_post_path()] + [("GET", "/props")]
    for method, path in requests:
        for headers in ({}, {"x-api-key": ""}, {"x-api-key": "sesam"}):
            assert server.request(method, path, "{}", JSON | headers)[0] == 401
        for headers in (
            {"x-api-key": "sesame", "authorization": "Bearer other"},
            {"x-api-key": "other", "authorization": "Bearer sesame"},
        ):
            assert server.request(method, path, "{}", JSON | headers)[0] in (200, 400)


def cors_response(server, method, origin, body=None, **headers):
    """Returns the status of a page's request, and the origin that may read the response."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(server.connect()) as connection:
        connection.request(method, CHAT, body, {"origin": origin} | headers)
        response = connection.getresponse()
        response.read()
        return response.status, response.getheader("access-control-allow-origin")


@pytest.mark.slow
def test_only_the_named_origin_passes_a_preflight_and_reads_answers(server):
    preflight = {
        "access_control_request_method": "POST",
        "access_control_request_headers": "content-type, x-api-key",
    }
    assert cors_response(server, "OPTIONS", PAGE, **preflight) == (200, PAGE)
    assert cors_response(server, "OPTIONS", "http://localhost:3001", **preflight) == (400, None)

    body = json.dumps({"messages": user("Hi"), "max_tokens": 1, "stream": True})
    assert cors_response(server, "POST", PAGE, body, **JSON) == (200, PAGE)
    assert cors_response(server, "POST", PAGE, "{}", **JSON) == (400, PAGE)
    assert cors_response(server, "POST", "https://page.example", body) == (415, None)


@pytest.mark.parametrize(
    ("given", "origin"),
    [
        ("HTTPS://Page.example:443/", "https://page.example"),
        ("http://[::1]:8000", "http://[::1]:8000"),
        ("vscode-webview://abc", "vscode-webview://abc"),
        ("*", "*"),
    ],
)
def test_an_origin_is_spelled_as_a_browser_spells_it(given, origin):
    assert parse_origin(given) == origin


@pytest.mark.parametrize(
    "given",
    ["", "null", "localhost:3000", "http://a/b", "http://*.a", "http://a:x", "http://a,http://b"],
)
def test_what_is_no_origin_is_refused(given):
    with pytest.raises(NtxError, match="is not an origin"):
        parse_origin(given)
