"""What passes through untouched, and where the proxy will and will not connect."""

import asyncio
import gzip
import json
import os
import ssl
import zlib

import aiohttp
import brotli
import pytest
import trustme
from aiohttp.compression_utils import ZstdDecompressor

from proxy import config
from proxy.server.serving import listen, running, url_of
from tests.support.chat import post, request
from tests.support.proxies import KEY, cli, until
from tests.support.replies import Raw, reply, text, think
from tests.support.upstream import Upstream

zstd = pytest.importorskip(ZstdDecompressor.__module__)
CODINGS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": brotli.compress,
    "zstd": zstd.compress,
}


async def raw_request(url, head):
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    writer.write(head.encode() + b"\r\nConnection: close\r\n\r\n")
    try:
        return await reader.readuntil(b"\r\n\r\n")
    finally:
        writer.close()


@pytest.mark.parametrize(
    ("method", "path", "data"),
    [
        ("GET", "/v1/models?limit=1&after=a%2Fb+c", None),
        ("POST", "/v1/messages/batches", b'{ "requests" : [] }'),
        ("POST", "/v1/files", bytes(range(256)) * 12_000),
        ("POST", "/v1/messages", b"{ not even JSON"),
        ("DELETE", "/v1/files/file_1", None),
    ],
    ids=["get", "batch", "file", "off", "delete"],
)
async def test_bodies_and_headers_pass_both_ways(proxy, upstream, method, path, data):
    back = {"Content-Encoding": "gzip", "retry-after": "3", "x-novel": "b", "Set-Cookie": "a=b"}
    packed = gzip.compress(b"packed")
    sent = {"anthropic-beta": "x,y", "x-novel": "a", "Accept-Encoding": "gzip", "x-think": "off"}
    for _ in range(2):
        upstream.will(Raw(packed, status=207, headers=back))
        answer = await post(
            proxy.url, data, sent | {"Connection": "x-hop", "x-hop": "1"}, path, method
        )
    assert (answer.status, answer.data) == (207, packed)
    assert {name: answer.headers[name] for name in back} == back
    received = upstream.received[1]
    assert (received.method, received.target, received.data) == (method, path, data or b"")
    assert [received.headers.get(name) for name in sent] == ["x,y", "a", "gzip", None]
    assert received.headers["x-api-key"] == KEY
    assert not {"x-hop", "Cookie"} & set(received.headers)


async def test_head_keeps_its_length(proxy, upstream):
    upstream.will(Raw(b"", headers={"Content-Length": "42"}))
    answer = await post(proxy.url, None, path="/api/hello", method="HEAD")
    assert (answer.status, answer.headers["Content-Length"]) == (200, "42")


async def test_a_relayed_stream_is_not_buffered_and_a_cut_is_a_cut(proxy, upstream):
    upstream.will(reply("aaabbbccc", gate=(gate := asyncio.Event()), fault="cut", after=4))
    options = {"json": request("Hi", stream=True), "headers": {"x-think": "off"}}
    async with (
        aiohttp.ClientSession() as http,
        http.post(proxy.url + "/v1/messages", **options) as got,
    ):
        await asyncio.wait_for(got.content.readuntil(b"aaa"), 20)
        gate.set()
        assert b"event: error" in await got.read()
    upstream.will(reply("Hello.", fault="cut", after=1))
    assert (await post(proxy.url, request("Hi"), {"x-think": "off"})).status == 502


@pytest.mark.parametrize("coding", CODINGS)
async def test_compression_in_either_direction(proxy, upstream, coding):
    first = {"id": "msg_1", "content": [think("x")], "stop_reason": "tool_use"}
    upstream.will(
        Raw(CODINGS[coding](json.dumps(first).encode()), headers={"Content-Encoding": coding})
    )
    upstream.will(reply("Done."))
    packed = CODINGS[coding](json.dumps(request("Hi" * 2_000_000)).encode())
    answer = await post(proxy.url, packed, {"Content-Encoding": coding})
    assert answer.message()["content"] == [text("Done.")]
    assert len(upstream.seen[1]["messages"][0]["content"]) == 4_000_000
    assert "Content-Encoding" not in upstream.received[0].headers


async def test_only_the_configured_upstream_is_reached(start, upstream):
    async with Upstream() as other:
        proxy = await start(url=upstream.url + "/prefix")
        elsewhere = other.url.removeprefix("http://")
        for line in (
            f"GET {other.url}/x",
            f"GET //{elsewhere}/x",
            f"GET /@{elsewhere}/x",
            "GET /x",
        ):
            head = f"{line} HTTP/1.1\r\nHost: {elsewhere}\r\nX-Forwarded-Host: {elsewhere}"
            assert b" 200 " in await raw_request(proxy.url, head)
        for line in (
            "GET /../x",
            "GET /a/%2e%2E/x",
            "GET /r/default/..",
            f"CONNECT {elsewhere}",
            "OPTIONS *",
        ):
            assert b" 400 " in await raw_request(proxy.url, f"{line} HTTP/1.1\r\nHost: a")
        for mode in ("on", "off"):
            upstream.will(Raw(b"", status=307, headers={"Location": other.url}))
            answer = await post(proxy.url, request("Hi"), {"x-think": mode})
            assert (answer.status, answer.headers["Location"]) == (307, other.url)
    assert not other.received
    assert all(each.target.startswith("/prefix/") for each in upstream.received)
    assert {each.headers["Host"] for each in upstream.received} == {upstream.url[7:]}


async def test_the_proxy_notices_that_it_is_its_own_upstream(tmp_path):
    listener = listen("127.0.0.1", 0)
    url = url_of(listener)
    async with running(config.load({"upstream": url, "state_dir": tmp_path}, {}), listener, print):
        answer = await post(url, request("Hi"))
    assert answer.status == 508 and "its own upstream" in answer.error()["message"]
    refused = cli(
        "serve", "--port", url.rpartition(":")[2], "--upstream", url, "--state-dir", tmp_path
    )
    assert refused.returncode == 2 and "its own upstream" in refused.stderr


async def test_a_private_ca_and_https_proxy(start, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    secure = await Upstream(lambda _: reply("Hello.")).start(ssl=context)
    tunnels = []

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        tunnels.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection(*secure.url[8:].split(":"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    untrusting = await post((await start(url=secure.url)).url, request("Hi"))
    assert untrusting.status == 502 and "ca_file" in untrusting.error()["message"]
    async with await asyncio.start_server(tunnel, "127.0.0.1") as gateway:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{gateway.sockets[0].getsockname()[1]}")
        for bypass in ("127.0.0.1", "elsewhere"):
            monkeypatch.setenv("NO_PROXY", bypass)
            proxy = await start('ca_file = "ca.pem"', url=secure.url)
            assert (await post(proxy.url, request("Hi"))).message()["content"] == [text("Hello.")]
            assert len(tunnels) == (bypass == "elsewhere")
        assert tunnels[0].startswith(b"CONNECT " + secure.url[8:].encode())
        await secure.__aexit__()


async def test_connections_are_kept_and_not_capped(proxy, upstream):
    gate = asyncio.Event()
    upstream.model = lambda _: reply("Hello.", gate=gate, after=1)
    asking = asyncio.gather(*(post(proxy.url, request("Hi", stream=True)) for _ in range(130)))
    await until(lambda: upstream.active == 130)
    gate.set()
    assert {answer.status for answer in await asking} == {200}
    await post(proxy.url, request("Hi", stream=True))
    assert len({each.port for each in upstream.received}) == 130


@pytest.mark.parametrize(
    ("variables", "way"),
    [
        ({"ALL_PROXY": "{gateway}"}, "gateway"),
        ({"all_proxy": "{address}"}, "gateway"),
        ({"ALL_PROXY": "socks5://{address}", "HTTP_PROXY": "{gateway}"}, "gateway"),
        ({"ALL_PROXY": "{gateway}", "NO_PROXY": "127.0.0.1"}, "direct"),
        ({"ALL_PROXY": "{gateway}", "NO_PROXY": "elsewhere, *"}, "direct"),
        ({"ALL_PROXY": "{gateway}", "NO_PROXY": "http://127.0.0.1"}, "direct"),
        ({"ALL_PROXY": "{gateway}", "NO_PROXY": "https://127.0.0.1"}, "gateway"),
        ({"ALL_PROXY": "socks5://me:hunter2@{address}"}, "refused"),
        ({"ALL_PROXY": "http://me:hunter2@127.0.0.1:port"}, "refused"),
    ],
)
async def test_proxy_variables_are_read_as_the_sdk_reads_them(
    proxy, upstream, monkeypatch, variables, way
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    upstream.will(reply("direct"))
    async with Upstream(lambda _: reply("gateway")) as gateway:
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(gateway=gateway.url, address=gateway.url[7:]))
        answer = await post(proxy.url, request("Hi"))
    if way == "refused":
        assert answer.status == 502 and "ALL_PROXY" in answer.error()["message"]
        assert b"hunter2" not in answer.data and not upstream.received
    else:
        assert answer.message()["content"] == [text(way)]
