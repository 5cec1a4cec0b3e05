import re

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from proxy import config
from proxy.cli import main, options
from proxy.config.schema import MODEL_KEYS, TOP_KEYS
from proxy.core.wire import notes
from proxy.errors import UserError
from tests.support.chat import post
from tests.support.proxies import ROOT

SAMPLE = 'policy = "retail"\nmax_rounds = 3\n\n[routes.support]\nthink = "tool"\n'


@pytest.fixture
def load(tmp_path):
    def load(source, environ=None, **flags):
        (tmp_path / "c.toml").write_bytes(source if isinstance(source, bytes) else source.encode())
        return config.load({"config": tmp_path / "c.toml", **flags}, environ or {})

    return load


def test_flags_beat_variables_which_beat_the_file_and_routes_inherit(load, tmp_path):
    environ = {"THINK_PROXY_POLICY": "coding", "THINK_PROXY_PORT": "1", "THINK_PROXY_LOCKED": "Yes"}
    loaded = load('port = 2\npolicies = "mine"\n' + SAMPLE, environ, policy="airline")
    route = loaded.routes["support"]
    assert (loaded.port, loaded.policies) == (1, tmp_path / "mine")
    assert (route.policy, route.max_rounds, route.think, route.locked) == (
        "airline",
        3,
        "tool",
        True,
    )


def test_a_store_path_is_relative_to_the_file(load, tmp_path):
    assert load("store = 'sqlite:///my.db'").store == f"sqlite:///{tmp_path}/my.db"


def test_a_kubernetes_service_link_is_no_port(load):
    assert load("", {"THINK_PROXY_PORT": "tcp://think-proxy:1"}).port == 8787


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n\r\n"),
        SAMPLE.upper(),
    ],
)
def test_a_file_as_people_save_it(load, saved):
    assert load(saved).routes == load(SAMPLE).routes


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("polcy = 'a'", "polcy: unknown key. Did you mean policy?"),
        (
            "[routes.a]\nmax_rounds = 0",
            "routes.a.max_rounds: 0 is not valid. Use a whole number from 1",
        ),
        ("[routes.a]\nport = 1", "routes.a.port: move it to the top"),
        ("think = 'maybe'", "think: 'maybe' is not valid. Use one of: on"),
        ("idle_seconds = nan", "idle_seconds: nan is not valid. Use a number above 0"),
        ("upstream = 'https://me:hunter2@host'", "upstream: the value is not valid. Use an http"),
        ("upstream = 'https://host/v1/'", "upstream: the value is not valid. Leave out /v1"),
        ("redact = ['(']", "redact: the value is not valid. Fix the regular expression"),
        ("api_key_env = 'KEY'", "route default: set both api_key_env and proxy_key_env"),
        ("[routes.a]\n[routes.A]", "routes.A: the name is taken"),
        ("[routes.'a b']", "routes.a b: a route's name stands in URLs"),
        ("admin_host = '0.0.0.0'", "admin_host: beyond loopback the admin listener needs a token"),
        ("routes = 1", "routes: write each entry as a section"),
        ("models = ['a']", "models: put it under [routes.NAME]"),
        (r'redact = ["\bcard"]', r"redact: in double quotes, TOML reads \b as a backspace"),
        ("[routes.a]\nmeter = true", "routes.a.meter: unknown key"),
        ("redact = [['hunter2']]", "redact: the value is not valid. Use a list of texts"),
        ("locked = 2", "locked: 2 is not valid. Use true or false"),
        ("upstream = 'http://host:port'", "upstream: the value is not valid. Use an http"),
        ("store = 'redsi://:hunter2@host'", "store: the value is not valid. Use sqlite"),
        ("[route.a]", "route: unknown key. Did you mean routes?"),
        ("[model_table.a]\nmode = 'off'", "model_table.\"a\".mode: 'off' is not valid. Use one"),
        ("Port = 1\nport = 2", "port: it is set twice"),
        ("policy = general", "not valid TOML"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, source, said):
    with pytest.raises(UserError, match=re.escape(f"c.toml: {said}")):
        load(source)


def test_every_setting_and_note_is_documented():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    codes = [text.partition(":")[0] for name, text in vars(notes).items() if name.isupper()]
    assert [name for name in [*TOP_KEYS, *MODEL_KEYS, *codes] if f"`{name}`" not in docs] == []


def test_a_mistake_in_a_flag_or_a_variable_names_it(load):
    with pytest.raises(UserError, match=r"^--port: 'x' is not valid. Use a whole number"):
        load("", port="x")
    with pytest.raises(UserError, match=r"^THINK_PROXY_USAGE: 'all' is not valid. Use one of"):
        load("", {"THINK_PROXY_USAGE": "all"})


def test_a_pattern_keeps_its_spaces_and_backslashes(load):
    assert [each.pattern for each in load(r"redact = ' \bcard '").redact] == [r" \bcard "]


HOLDS_KEY = "api_key_env = 'HELD'\nproxy_key_env = 'TICKETS'\n[routes.other]\n"
SIGNS = "upstream = 'https://bedrock-runtime.us-east-1.amazonaws.com'\nauth = 'aws'\n"


@pytest.mark.parametrize(
    ("source", "credential"),
    [
        (HOLDS_KEY + "upstream = 'https://API.anthropic.com:443/prefix'", ("HELD", "caller")),
        (HOLDS_KEY + "upstream = 'https://example.com'", ("", "caller")),
        (HOLDS_KEY + "upstream = 'https://example.com'\napi_key_env = 'HELD'", ("HELD", "caller")),
        (SIGNS + "[routes.other]", ("", "aws")),
        (SIGNS + "[routes.other]\nupstream = 'https://example.com'", ("", "caller")),
    ],
)
def test_a_credential_is_inherited_only_for_the_same_host(load, source, credential):
    route = load(source).routes["other"]
    assert (route.api_key_env, route.auth) == credential


@pytest.mark.parametrize("other", ["http://api.anthropic.com", "https://a.services.ai.azure.com"])
def test_a_route_that_is_left_with_no_credential_for_a_cloud_is_refused(load, other):
    with pytest.raises(UserError, match=r"route other: .* none is inherited from another host"):
        load(HOLDS_KEY + f"upstream = '{other}'")


async def test_another_host_gets_neither_the_held_key_nor_the_proxy_key(start, monkeypatch):
    monkeypatch.setenv("HELD", "sk-test-held-by-the-route")
    monkeypatch.setenv("TICKETS", "a-long-ticket")
    seen = []

    async def note(asked):
        seen.append(str(asked.headers))
        return web.json_response({})

    async with RawTestServer(note) as other:
        proxy = await start(HOLDS_KEY + f"upstream = 'http://127.0.0.1:{other.port}'")
        for key, status in (("a-long-ticket", 200), ("wrong", 401)):
            headers = {"x-api-key": key, "x-think-route": "other"}
            answer = await post(proxy.url, None, headers, path="/v1/models", method="GET")
            assert answer.status == status
    [headers] = seen
    assert "sk-test" not in headers and "ticket" not in headers


@pytest.mark.parametrize("flag", ["--guards", "--config"])
def test_a_second_file_of_safety_settings_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        main(["check", flag, "one.toml", flag, "two.toml"])
    assert f"{flag} was given more than once" in capsys.readouterr().err


def test_guards_that_a_command_would_bypass_are_refused(load, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    with pytest.raises(UserError, match="the guards would do nothing"):
        options.bypass_warnings(load("guards = 'rules.toml'").routes["default"])
