import base64

import pytest

from proxy import config
from proxy.config import Config
from proxy.errors import UserError
from proxy.server.serving import listen, url_of
from proxy.telemetry.metrics import Metrics
from proxy.viewer.access import TOKEN_FILE, address, own_token
from proxy.viewer.app import ProxyInfo, running
from tests.support.chat import post, request
from tests.support.replies import error, reply

BASIC = "Basic " + base64.b64encode(b"anyone:t0ken").decode()


@pytest.mark.parametrize(
    ("token", "headers", "metrics", "log"),
    [
        ("", {}, 200, 401),
        ("", {"Host": "LocalHost:1", "X-Think-Viewer": ""}, 200, 401),
        ("", {"Host": "[::1]:1", "Authorization": "Bearer "}, 200, 401),
        ("", {"Host": "rebound.example"}, 403, 401),
        ("", {"Host": "127.0.0.1.example"}, 403, 401),
        ("t0ken", {}, 401, 401),
        ("t0ken", {"Authorization": "Bearer wrong é"}, 401, 401),
        ("t0ken", {"Authorization": "Basic é", "X-Think-Viewer": "%ff é"}, 401, 401),
        ("t0ken", {"Authorization": "Bearer t0ken", "Host": "proxy.example"}, 200, 200),
        ("t0ken", {"Authorization": BASIC}, 200, 200),
        ("t0ké n", {"Authorization": BASIC, "X-Think-Viewer": "t0k%C3%A9%20n"}, 200, 200),
    ],
)
async def test_who_gets_in(tmp_path, token, headers, metrics, log):
    listener = listen("127.0.0.1", 0)
    expected = {"/metrics": metrics, "/api/status": log, "/": 200, "/static/api.js": 200}
    async with running(listener, tmp_path, Metrics(), token):
        for path, status in expected.items():
            assert (await post(url_of(listener), None, headers, path, "GET")).status == status


async def test_the_printed_address_has_a_token_that_opens_the_log(tmp_path):
    listener = listen("127.0.0.1", 0)
    url, _, token = address(url_of(listener), Config(state_dir=tmp_path)).partition("/?token=")
    async with running(listener, tmp_path, Metrics()):
        for shown, status in ((token, 200), (token[:-1], 401)):
            headers = {"Authorization": f"Bearer {shown}"}
            assert (await post(url, None, headers, "/api/log", "GET")).status == status
    assert address(url, Config(state_dir=tmp_path, admin_token="t0ken")) == f"{url}/"


def test_the_token_is_kept_for_its_owner_alone(tmp_path):
    after_a_restart, path = own_token.__wrapped__, tmp_path / TOKEN_FILE
    first = own_token(tmp_path)
    assert (after_a_restart(tmp_path), path.stat().st_mode & 0o777) == (first, 0o600)
    path.chmod(0o644)  # Others may have read it.
    assert first != after_a_restart(tmp_path) == path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("\n")
    assert len(after_a_restart(tmp_path)) == 48
    assert len(own_token(tmp_path / "not writable")) == 48


@pytest.mark.parametrize("admin_token", ["t0ken", ""])
async def test_the_metrics_token_opens_only_the_metrics(tmp_path, admin_token):
    loaded = config.load({}, {"THINK_PROXY_METRICS_TOKEN": "scraper"})
    listener = listen("127.0.0.1", 0)

    async def status(path, token):
        headers = {"Authorization": f"Bearer {token}", "Host": "proxy.example"}
        return (await post(url_of(listener), None, headers, path, "GET")).status

    async with running(listener, tmp_path, Metrics(), admin_token, ProxyInfo(None, lambda: loaded)):
        assert await status("/metrics", "scraper") == 200
        assert await status("/metrics", "t0ken") == (200 if admin_token else 401)
        assert await status("/metrics", "") == 401
        for path in ("/static/../api/log", "/api/log", "/api/conversations", "/metrics/../api/log"):
            assert await status(path, "scraper") == 401
    assert "scraper" not in repr(loaded)


def test_the_two_tokens_must_differ():
    with pytest.raises(UserError, match="same as admin_token"):
        config.load({"admin_token": "one", "metrics_token": "one"}, {})


async def test_beyond_loopback_it_needs_a_token(tmp_path):
    with listen("0.0.0.0", 0) as listener, pytest.raises(UserError, match="ADMIN_TOKEN"):
        async with running(listener, tmp_path, Metrics()):
            pass


async def test_refusals_and_errors_are_counted(start, upstream):
    proxy = await start(observer=(metrics := Metrics()))
    upstream.will(reply(stop="refusal"), error(529), error(529))
    for mode in ("on", "on", "off"):
        await post(proxy.url, request("Hi"), {"x-think": mode})
    await post(proxy.url, request("Hi"), {"x-think-route": "a caller's text"})
    text = metrics.render().decode()
    assert 'refusals_total{mode="tool",route="default"} 1.0' in text
    assert 'errors_total{route="default",status="529"} 2.0' in text
    assert "a caller's text" not in text
