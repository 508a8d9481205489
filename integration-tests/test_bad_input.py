"""Bad input gets a JSON error with its cause, and costs nobody else anything."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from .harness import token_ids

ROUTES = ["/generate", "/generate_stream", "/"]


@pytest.fixture(autouse=True)
def bystander(server, cases):
    """A request that runs during each test, and one that follows it."""
    case = cases["rank-16"]

    def ask(length):
        answer = server.generate(case.prompt, adapter_id=case.adapter, max_new_tokens=length, ignore_eos_token=True)
        assert len(token_ids(answer)) == length
        assert token_ids(answer)[: len(case.tokens)] == case.tokens

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(ask, 30)
        yield
        running.result()
    ask(len(case.tokens))


def error(server, route, status, prompt="the small boat", **parameters):
    response = server.http.post(route, json={"inputs": prompt, "parameters": parameters})
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    assert response.json().keys() == {"error", "error_type"}
    return response.json()["error"]


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_adapter_is_never_answered_by_the_base(server, scratch, route):
    assert "no such folder" in error(server, route, 424, adapter_id=str(scratch / "nothing"))
    assert "nobody/nothing" in error(server, route, 424, adapter_id="nobody/nothing")
    assert "not a Hub id" in error(server, route, 424, adapter_id=" ")


@pytest.mark.parametrize("route", ROUTES)
def test_a_misspelt_field_is_named_beside_the_right_one(server, cases, route):
    message = error(server, route, 422, adapter_ids=cases["rank-16"].adapter)
    assert "adapter_ids" in message
    assert "adapter_id" in message.replace("adapter_ids", "")


def test_an_adapter_named_outside_parameters_is_not_ignored(server, cases):
    response = server.http.post("/generate", json={"inputs": "the boat", "adapter_id": cases["rank-16"].adapter})
    assert response.status_code == 422
    assert "adapter_id" in response.json()["error"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_that_is_too_long_is_told_its_length_and_the_limit(server, route):
    limit = server.http.get("/info").json()["max_input_length"]
    message = error(server, route, 422, " the" * 700)
    assert "701" in message
    assert str(limit) in message
    assert f"{limit} new tokens" in error(server, route, 422, max_new_tokens=limit)


@pytest.mark.parametrize("route", ROUTES)
def test_a_path_outside_the_roots_is_forbidden_whether_or_not_it_exists(server, cases, scratch, tmp_path, route):
    outside = shutil.copytree(cases["rank-16"].adapter, tmp_path / "outside")
    (scratch / tmp_path.name).symlink_to(outside)
    paths = [outside, tmp_path / "nothing", scratch / tmp_path.name, f"{scratch}/../{tmp_path.name}/outside"]
    (message,) = {error(server, route, 403, adapter_id=str(path)).replace(str(path), "") for path in paths}
    assert "--adapter-root" in message


def test_a_source_that_is_not_supported_is_refused_by_name(server):
    assert "pbase" in error(server, "/generate", 424, adapter_id="a/1", adapter_source="pbase")


@pytest.mark.parametrize("adapter", ["s3://bucket/a", "gs://bucket/a"])
def test_a_bucket_that_is_not_a_root_is_not_read(server, adapter):
    assert "--adapter-root" in error(server, "/generate", 403, adapter_id=adapter)


def test_a_body_that_is_not_json_gets_a_json_error(server):
    response = server.http.post("/generate", content=b'{"inputs": ', headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]


def test_a_doubled_slash_reaches_the_same_route(server, cases):
    case = cases["rank-3"]
    parameters = {"adapter_id": case.adapter, "max_new_tokens": 12, "ignore_eos_token": True, "details": True}
    response = server.http.post(f"{server.url}//generate", json={"inputs": case.prompt, "parameters": parameters})
    assert response.request.url.raw_path == b"//generate"
    assert token_ids(response.json()) == case.tokens
