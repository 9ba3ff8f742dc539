"""The proxy, between a client and two mock engines."""

import asyncio
import contextlib
import gzip
import json

import pytest
from aiohttp import ClientSession, DummyCookieJar, web
from aiohttp.test_utils import TestServer

from widelane.vllm import proxy

STORED = {"widelane_tokens": 16}


async def stored(request):
    return web.json_response({"kv_transfer_params": STORED})


async def echo(request):
    return web.json_response({"headers": dict(request.headers), "body": await request.text()})


def serve(handler):
    application = web.Application(client_max_size=1 << 26)
    application.router.add_route("*", "/{path:.*}", handler)
    return TestServer(application)


def ask(*requests, prefill=stored, decode=echo):
    """Posts each request in turn, and returns the answers with their bodies."""

    async def run():
        async with contextlib.AsyncExitStack() as stack:
            engines = [await stack.enter_async_context(serve(each)) for each in (prefill, decode)]
            # A cookie jar takes no cookies from a bare address.
            urls = [f"http://localhost:{engine.port}" for engine in engines]
            front = await stack.enter_async_context(TestServer(proxy._application(*urls)))
            client = await stack.enter_async_context(ClientSession(cookie_jar=DummyCookieJar()))
            answers = []
            for options in requests:
                async with client.post(front.make_url("/v1/completions"), **options) as answer:
                    answers.append((answer, await answer.read()))
            return answers

    return asyncio.run(run())


def seen_by_decode(*arguments, **options):
    return [json.loads(body) for _, body in ask(*arguments, **options)]


@pytest.mark.parametrize("length", [3, 1 << 21])
@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_each_engine_gets_its_own_options(length):
    async def prefill(request):
        first.update(await request.json())
        return await stored(request)

    first, body = {}, {"prompt": "}" * length, "n": 3, "max_tokens": 9, "stream": True}
    [seen] = seen_by_decode({"data": f" {json.dumps(body)}\n"}, prefill=prefill)
    assert json.loads(seen["body"]) == body | {"kv_transfer_params": STORED}
    assert (first["max_tokens"], first["stream"], first.get("n", 1)) == (1, False, 1)
    assert (first["prompt"], first["kv_transfer_params"]) == (
        body["prompt"],
        {"widelane_await": True},
    )


@pytest.mark.parametrize("text", ["[]", "null", "7", "<html>", "", '{"kv_transfer_params": [1]}'])
def test_the_second_engine_does_all_if_the_first_answers_oddly(text):
    async def prefill(_):
        return web.Response(text=text, content_type="application/json")

    [seen] = seen_by_decode({"json": {"prompt": "a"}}, prefill=prefill)
    assert json.loads(seen["body"]) == {"prompt": "a", "kv_transfer_params": None}


def test_a_body_that_is_not_an_object_is_refused():
    bodies = ["[1]", '[["a", 1]]', "{", "", "[" * 99999, "[" + "1," * (1 << 20) + "{}]"]
    assert {answer.status for answer, _ in ask(*({"data": body} for body in bodies))} == {400}


def test_headers_pass_both_ways_but_nothing_passes_between_clients():
    async def decode(request):
        body = gzip.compress((await echo(request)).body)
        headers = [("Content-Encoding", "gzip"), ("Retry-After", "7")]
        headers += [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
        return web.Response(body=body, status=429, headers=headers)

    headers = {"X-Tenant": "acme", "Connection": "X-Hop", "X-Hop": "1", "Content-Encoding": "gzip"}
    (answer, first), (_, second) = ask(
        {"data": gzip.compress(b"{}"), "headers": headers}, {"json": {}}, decode=decode
    )
    assert (answer.status, answer.headers["Retry-After"]) == (429, "7")
    assert answer.headers.getall("Set-Cookie") == ["a=1", "b=2"]
    assert json.loads(first)["headers"].keys() & headers.keys() == {"X-Tenant"}
    assert "Cookie" not in json.loads(second)["headers"]
