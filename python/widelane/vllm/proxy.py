"""Sends each request to one vLLM for its prefill, and then to another, which shares its pool.

python -m widelane.vllm.proxy --prefill http://127.0.0.1:8001 --decode http://127.0.0.1:8002
"""

import argparse
import asyncio
import contextlib
import json
import logging
import re
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import ClientError, ClientSession, ClientTimeout, DummyCookieJar, TCPConnector, web

from ._scheduler import AWAIT

_GENERATING = ("/v1/completions", "/v1/chat/completions")
#: These headers are about one connection, and not about the message.
_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host"}
_HOP_BY_HOP |= {"proxy-authenticate", "proxy-authorization", "proxy-connection", "expect"}
#: Options that only shape the response. They are dropped from the prefill request, or reset to
#: these defaults.
_OF_THE_ANSWER = {"stream_options": None, "max_completion_tokens": None, "min_tokens": 0, "n": 1}
_MOST_BODY_BYTES, _MOST_PARSED_BYTES, _PIECE_BYTES = 64 << 20, 1 << 20, 1 << 18
_PREFILL_SECONDS = 600


class _Proxy:
    def __init__(self, prefill: str, decode: str) -> None:
        self._prefill, self._decode = prefill.rstrip("/"), decode.rstrip("/")

    async def connect(self, _: Any) -> AsyncIterator[None]:
        async with ClientSession(
            connector=TCPConnector(limit=0),
            timeout=ClientTimeout(total=None, sock_connect=5),
            cookie_jar=DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        ) as self._session:
            yield

    async def handle(self, request: Any) -> Any:
        body = await request.read()
        parts = [memoryview(body)]
        if request.method == "POST" and request.path in _GENERATING:
            parts = _edited(body, {"kv_transfer_params": await self._prefilled(request, body)}, {})
        answer = web.StreamResponse()
        try:
            async with self._send(self._decode, request, parts) as decoded:
                answer.set_status(decoded.status)
                answer.headers.extend(_passed_on(decoded.headers))
                await answer.prepare(request)
                async for piece in decoded.content.iter_any():
                    await answer.write(piece)
        except ClientError as error:
            if answer.prepared:
                raise
            raise web.HTTPBadGateway(text=f"the decoding server failed: {error}") from None
        return answer

    async def _prefilled(self, request: Any, body: bytes) -> Any:
        """Runs the prefill, and returns its kv_transfer_params once the KV is stored.

        On failure it returns None, and the decoding server computes the prompt itself.
        """
        fields = {"max_tokens": 1, "stream": False, "kv_transfer_params": {AWAIT: True}}
        parts = _edited(body, fields, _OF_THE_ANSWER)
        timeout = ClientTimeout(total=_PREFILL_SECONDS, sock_connect=5)
        try:
            async with self._send(
                self._prefill, request, parts, "accept-encoding", timeout=timeout
            ) as answer:
                answer.raise_for_status()
                return {**json.loads(await answer.read())["kv_transfer_params"]}
        except (ClientError, asyncio.TimeoutError) as error:
            reason = getattr(error, "status", None) or str(error) or "no answer"
        except (ValueError, LookupError, TypeError, RecursionError):
            reason = "its answer has no kv_transfer_params"
        logging.getLogger("widelane").warning("the prefill server failed: %s", reason)
        return None

    def _send(
        self, server: str, request: Any, parts: list[memoryview], *left_out: str, **options: Any
    ) -> Any:
        async def pieces() -> AsyncIterator[bytes]:
            for part in parts:
                for start in range(0, len(part), _PIECE_BYTES):
                    yield bytes(part[start : start + _PIECE_BYTES])
                    # A fast engine accepts each piece without blocking, so yield to the other
                    # requests.
                    await asyncio.sleep(0)

        # aiohttp has already decompressed the body.
        headers = _passed_on(request.headers, "content-length", "content-encoding", *left_out)
        if size := sum(map(len, parts)):
            headers.append(("Content-Length", str(size)))
            if "Content-Type" not in request.headers:
                headers.append(("Content-Type", "application/json"))
            options["data"] = pieces()
        url = server + request.rel_url.raw_path_qs
        return self._session.request(
            request.method, url, headers=headers, allow_redirects=False, **options
        )


def _edited(body: bytes, fields: dict[str, Any], unset: dict[str, Any]) -> list[memoryview]:
    """Edits a JSON object: sets `fields`, and resets `unset`. Returns the new body in parts."""
    if len(body) <= _MOST_PARSED_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(given := json.loads(body), dict):
                kept = {name: value for name, value in given.items() if name not in unset}
                return [memoryview(json.dumps(kept | fields).encode())]
    elif re.match(rb'\s*{\s*"', body) and not body[(end := body.rfind(b"}")) + 1 :].strip():
        # Parsing so large a body would stall every other request, so append the fields instead. Of
        # two equal names in JSON, the last one wins.
        ending = b"," + json.dumps(unset | fields).encode()[1:]
        return [memoryview(body)[:end], memoryview(ending)]
    raise web.HTTPBadRequest(text="the body is not a JSON object")


def _passed_on(headers: Any, *left_out: str) -> list[tuple[str, str]]:
    named = re.findall(r"[^,\s]+", ",".join(headers.getall("Connection", ())).lower())
    dropped = {*_HOP_BY_HOP, *named, *left_out}
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def _application(prefill: str, decode: str) -> Any:
    proxy = _Proxy(prefill, decode)
    application = web.Application(client_max_size=_MOST_BODY_BYTES)
    application.cleanup_ctx.append(proxy.connect)
    application.router.add_route("*", "/{path:.*}", proxy.handle)
    return application


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prefill", required=True, metavar="URL")
    parser.add_argument("--decode", required=True, metavar="URL")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    application = _application(arguments.prefill, arguments.decode)
    web.run_app(application, host=arguments.host, port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
