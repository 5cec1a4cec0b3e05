"""Routes, headers, bad input and reloading."""

import json
import ssl

import pytest
import trustme

from tests.support.chat import LOOKUP, post, request
from tests.support.ports import refusing_url
from tests.support.proxies import until
from tests.support.replies import Raw, reply, think
from tests.support.upstream import Upstream

CONFIG = """
policy = "retail"
[routes.Support]
policy = "airline"
[routes.quiet]
think = false
[routes.small]
models = ["*-HAIKU-*"]
policy = "coding"
only_with_tools = true
[routes.fixed]
locked = true
"""


@pytest.fixture
async def proxy(start, upstream):
    upstream.model = lambda _: reply("Hello.")
    return await start(CONFIG)


@pytest.mark.parametrize(
    ("prefix", "headers", "fields", "expected"),
    [
        ("", {}, {}, "default tool retail"),
        ("/r/support", {}, {}, "support tool airline"),
        ("", {"X-Think-Route": "SUPPORT", "x-think-policy": "Coding"}, {}, "support tool coding"),
        ("/r/quiet", {}, {}, "quiet off none"),
        ("/r/quiet", {"x-think": "TRUE"}, {}, "quiet tool retail"),
        ("", {"x-think": "0"}, {}, "default off none"),
        ("", {"x-think": "Native"}, {}, "default native retail"),
        ("", {}, {"model": "claude-haiku-4-5", "tools": [LOOKUP]}, "small tool coding"),
        ("", {}, {"model": "claude-haiku-4-5"}, "small off none"),
        ("/r/support", {}, {"model": "claude-haiku-4-5"}, "support tool airline"),
        ("/r/fixed", {"x-think": "on"}, {}, "fixed tool retail"),
    ],
)
async def test_what_a_request_gets(proxy, upstream, prefix, headers, fields, expected):
    headers |= {"x-think-conversation": "order 7"}
    answer = await post(proxy.url + prefix, request("Hi", **fields), headers)
    (line,) = await until(lambda: proxy.log("turn"))
    assert f"{line['route']} {line['mode']} {line['policy']}" == expected
    said = [answer.headers[f"x-think-{name}"] for name in ("mode", "policy", "id")]
    assert said == [line["mode"], line["policy"], line["id"]]
    assert line["conversation"] == "order 7"
    (received,) = upstream.received
    assert received.target == "/v1/messages"
    assert not [name for name in received.headers if name.lower().startswith("x-think")]
    assert (received.data == json.dumps(request("Hi", **fields)).encode()) == (
        line["mode"] == "off"
    )


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b'{"messages": [', {}, 400, "not valid JSON"),
        (b'{"messages": 7, "a": [}', {}, 400, "not valid JSON"),
        (b"", {}, 400, "not valid JSON"),
        (b'{"messages":[],"system":"\xff"}', {}, 400, "not valid JSON"),
        (None, {"x-think": "maybe"}, 400, "on, true, 1, off, false, 0, tool, native"),
        (None, {"x-think-policy": "airlien"}, 400, "Did you mean airline?"),
        (None, {"x-think-policy": "../general", "x-think": "off"}, 400, "airline, coding, general"),
        (None, {"x-think-route": "nowhere"}, 400, "default, fixed, quiet, small, support"),
        (None, {"x-think-route": "fixed", "x-think": "off"}, 403, "locked"),
        (None, {"x-think-route": "fixed", "x-think-policy": "none"}, 403, "locked"),
        (None, {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (None, {"Content-Encoding": "lzma"}, 415, "gzip"),
    ],
)
async def test_bad_input_gets_an_error_that_names_the_cause(
    proxy, upstream, body, headers, status, cause
):
    answer = await post(proxy.url, request("Hi") if body is None else body, headers)
    assert answer.status == status and cause in answer.error()["message"]
    assert not upstream.received
    assert proxy.log("turn")[0]["error"]["status"] == status


@pytest.mark.parametrize("mode", ["on", "off"])
async def test_an_unreachable_upstream_is_named(start, mode):
    url = refusing_url()
    answer = await post((await start(url=url)).url, request("Hi"), {"x-think": mode})
    assert (answer.status, answer.error()["type"]) == (502, "api_error")
    assert f"cannot reach the upstream {url}" in answer.error()["message"]


@pytest.mark.parametrize(
    "body",
    [
        [1, 2],
        {"prompt": "Hi"},
        {"messages": ["Hi"]},
        request("Hi", tools={"a": 1}),
        request("Hi", tools=[1]),
        request("Hi", system=7),
        request("Hi", model=7),
        request({"role": "user", "content": [{"text": "no type"}]}),
        request("Hi", {"role": "assistant", "content": 7}, "More"),
    ],
)
async def test_a_body_that_is_not_understood_goes_up_unchanged(proxy, upstream, body):
    upstream.strict = False
    upstream.will(Raw(b"as it is", status=422))
    data = json.dumps(body, indent=1).encode()
    answer = await post(proxy.url, data)
    assert (upstream.received[0].data, answer.status, answer.data) == (data, 422, b"as it is")
    assert answer.headers["x-think-note"].startswith("not_understood")
    assert proxy.notes() == ["not_understood"]


async def test_a_route_that_is_off_logs_usage_and_changes_nothing(start, upstream, stream):
    proxy = await start(think="off")
    own = think("the caller's")
    upstream.will(reply(own))
    data = json.dumps(request("Hi", stream=stream), indent=1).encode()
    assert (await post(proxy.url, data)).message()["content"] == [own]
    assert upstream.received[0].data == data
    assert (proxy.log("turn")[0]["usage"]["output_tokens"], proxy.thoughts()) == (7, [])


async def test_a_route_has_its_own_upstream(start, upstream):
    async with Upstream(lambda _: reply("Other.")) as other:
        proxy = await start(f'[routes.other]\nupstream = "{other.url}/behind/a/prefix/"')
        await post(proxy.url + "/r/other", request("Hi"), path="/v1/messages?beta=true&a=%2F")
    assert other.received[0].target == "/behind/a/prefix/v1/messages?beta=true&a=%2F"
    assert not upstream.received


@pytest.mark.parametrize(
    "broken", ['policy = "airline', 'policy = "nothing"', "max_rounds = 0", ""]
)
async def test_the_config_reloads_and_a_broken_edit_keeps_the_last_good(proxy, tmp_path, broken):
    async def headers_with(config):
        (tmp_path / "config.toml").write_text(config)
        return (await post(proxy.url, request("Hi"))).headers

    assert (await headers_with('policy = "coding"\nport = 1'))["x-think-policy"] == "coding"
    assert "A restart is needed for: port" in proxy.reports[-1]
    headers = await headers_with(broken)
    assert headers["x-think-policy"] == "coding" and "broken_edit" in headers["x-think-note"]
    assert "config.toml" in proxy.reports[-1] and "last good" in proxy.reports[-1]
    assert "x-think-note" not in await headers_with('policy = "general"')


async def test_a_refused_edit_reads_a_ca_file_again_only_if_it_has_changed(
    start, tmp_path, monkeypatch
):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    routes = "".join(f'[routes.r{number}]\nca_file = "ca.pem"\n' for number in range(3))
    settings = (await start(routes)).inside.services.settings
    (tmp_path / "config.toml").write_text(routes + '[routes.new]\npolicy = "nothing"')
    with monkeypatch.context() as patch:
        patch.delattr(ssl, "SSLContext")
        settings.refresh()
    assert "nothing" in settings.stale
    (tmp_path / "ca.pem").write_text("not a certificate")
    monkeypatch.setattr("proxy.server.settings.monotonic", lambda: float("inf"))
    settings.refresh()
    assert "ca_file: cannot use" in settings.stale


async def test_policies_reload_and_a_broken_edit_keeps_the_last_good(start, upstream, tmp_path):
    upstream.model = lambda _: reply("Hello.")
    (folder := tmp_path / "policies").mkdir()
    proxy = await start(policies=folder)
    for source, noted in (("Mine.", False), ("+++\nsummary = \n+++\nBroken.", True), (None, True)):
        (folder / "General.MD").write_text(source) if source else (folder / "General.MD").unlink()
        answer = await post(proxy.url, request("Hi"))
        assert upstream.seen[-1]["system"][0]["text"] == "Mine."
        assert ("x-think-note" in answer.headers) == noted
    assert len(proxy.reports) == 2 and "General.MD" in proxy.reports[0]


async def test_a_refused_config_is_taken_once_its_policy_exists(start, upstream, tmp_path):
    upstream.model = lambda _: reply("Hello.")
    proxy = await start('policies = "."')
    (tmp_path / "config.toml").write_text('policies = "."\npolicy = "later"')
    assert (await post(proxy.url, request("Hi"))).headers["x-think-policy"] == "general"
    (tmp_path / "later.md").write_text("Later.")
    await until(
        lambda: proxy.inside.services.settings.refresh().routes["default"].policy == "later"
    )
    assert "x-think-note" not in (await post(proxy.url, request("Hi"))).headers
