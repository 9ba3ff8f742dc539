"""Sends each request to one vLLM for its prefill, and then to another, which shares its pool.

python -m widelane.vllm.proxy --prefill http://127.0.0.1:8001 --decode http://127.0.0.1:8002
"""

import argparse
import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector, web

from ._scheduler import AWAIT

_GENERATING = ("/v1/completions", "/v1/chat/completions")
_PASSED_ON = ("Authorization", "Content-Type", "X-Request-Id")
_OF_THE_ANSWER = ("stream_options", "max_completion_tokens", "min_tokens", "n")
_MOST_BODY_BYTES = 64 << 20
_PREFILL_SECONDS = 600


class _Proxy:
    def __init__(self, prefill: str, decode: str) -> None:
        self._prefill, self._decode = prefill.rstrip("/"), decode.rstrip("/")

    async def connect(self, _: Any) -> AsyncIterator[None]:
        timeout = ClientTimeout(total=None, sock_connect=5)
        async with ClientSession(connector=TCPConnector(limit=0), timeout=timeout) as self._session:
            yield

    async def handle(self, request: Any) -> Any:
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        content: dict[str, Any] = {"data": await request.read()}
        if request.method == "POST" and request.path in _GENERATING:
            try:
                body = dict(await request.json())
            except (ValueError, TypeError, RecursionError):
                raise web.HTTPBadRequest(text="the body is not a JSON object") from None
            content = {
                "json": body
                | {"kv_transfer_params": await self._prefilled(request.path, body, headers)}
            }
        answer = web.StreamResponse()
        try:
            url = self._decode + request.rel_url.raw_path_qs
            async with self._session.request(
                request.method, url, headers=headers, allow_redirects=False, **content
            ) as decoded:
                answer.set_status(decoded.status)
                answer.content_type = decoded.content_type
                await answer.prepare(request)
                async for piece in decoded.content.iter_any():
                    await answer.write(piece)
        except ClientError as error:
            if answer.prepared:
                raise
            raise web.HTTPBadGateway(text=f"the decoding server failed: {error}") from None
        return answer

    async def _prefilled(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> Any:
        """Its answer comes once the KV is stored. Without one, the other server does all."""
        first = {name: value for name, value in body.items() if name not in _OF_THE_ANSWER}
        first |= {"max_tokens": 1, "stream": False, "kv_transfer_params": {AWAIT: True}}
        timeout = ClientTimeout(total=_PREFILL_SECONDS, sock_connect=5)
        try:
            async with self._session.post(
                self._prefill + path, json=first, headers=headers, timeout=timeout
            ) as answer:
                return (await answer.json()).get("kv_transfer_params")
        except (ClientError, asyncio.TimeoutError, ValueError) as error:
            logging.getLogger("widelane").warning("the prefill server failed: %s", error)
            return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prefill", required=True, metavar="URL")
    parser.add_argument("--decode", required=True, metavar="URL")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    proxy = _Proxy(arguments.prefill, arguments.decode)
    application = web.Application(client_max_size=_MOST_BODY_BYTES)
    application.cleanup_ctx.append(proxy.connect)
    application.router.add_route("*", "/{path:.*}", proxy.handle)
    web.run_app(application, host=arguments.host, port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
