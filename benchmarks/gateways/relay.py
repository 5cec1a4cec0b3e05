"""The floor: `python -m benchmarks.gateways.relay PORT UPSTREAM [--parse]`.

A relay that sets aiohttp up for speed as the proxy does: uvloop, the low-level server, smaller
buffers, and one write for a body that has already arrived. It lacks the proxy's `read_ready`, which
reaches into aiohttp. With `--parse` it also parses and re-serialises requests.
"""

import asyncio
import sys
from collections.abc import Callable, Mapping

import aiohttp
import uvloop
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

HOP_BY_HOP = frozenset(
    {"connection", "expect", "host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"proxy-authenticate", "proxy-authorization", "proxy-connection"}
)


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in HOP_BY_HOP])


async def serve(port: int, upstream: str, rewrite: Callable[[bytes], bytes] | None) -> None:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        read_bufsize=1 << 16,
    )

    async def send(request: web.BaseRequest) -> aiohttp.ClientResponse:
        headers, content = end_to_end(request.headers), request.content
        body: bytes | aiohttp.StreamReader
        if rewrite:
            body = rewrite(await content.read())
            headers["Content-Length"] = str(len(body))
        else:
            body = content.read_nowait() if content.is_eof() else content
        url = URL(upstream + request.raw_path, encoded=True)
        return await session.request(
            request.method, url, headers=headers, data=body, allow_redirects=False
        )

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        async with await send(request) as reply:
            headers, content = end_to_end(reply.headers), reply.content
            if content.is_eof():
                return web.Response(
                    status=reply.status, headers=headers, body=content.read_nowait()
                )
            response = web.StreamResponse(status=reply.status, headers=headers)
            await response.prepare(request)
            while chunk := await content.readany():
                await response.write(chunk)
            await response.write_eof()
            return response

    server = web.Server(
        handle,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        read_bufsize=1 << 16,
    )
    runner = web.ServerRunner(server)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.Event().wait()


def round_trip() -> Callable[[bytes], bytes]:
    import orjson  # here, so that it is no part of the plain relay's memory and start-up

    return lambda body: orjson.dumps(orjson.loads(body))


if __name__ == "__main__":
    rewrite = round_trip() if "--parse" in sys.argv else None
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2], rewrite))
