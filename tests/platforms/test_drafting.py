"""`policies draft` and `tune` ask their model on the route's cloud, with its credential."""

import asyncio

import pytest

from proxy import config
from proxy.errors import UserError
from proxy.lab.compare.trial import spending_of_answer
from proxy.lab.draft.author import Author
from proxy.prices import Prices
from tests.platforms.calls import BEDROCK_MODEL, VERTEX_MODEL
from tests.support import clouds
from tests.support.clouds import REGION, TOKENS
from tests.support.ports import refusing_url
from tests.support.proxies import cli
from tests.support.replies import reply

ANTHROPICS = "sk-ant-dummy-key-for-another-service"
MODEL = "claude-sonnet-4-6"
HELD = {"api_key_env": "HELD", "proxy_key_env": "TICKETS"}
PLACE = {"CLOUD_ML_REGION": "global", "ANTHROPIC_VERTEX_PROJECT_ID": "shop"}
#: The stand-in, the platform, the model, more settings and more variables.
SETUPS = {
    "bedrock": (clouds.Bedrock, "bedrock", BEDROCK_MODEL, {}, {}),
    "bedrock, 4.6": (clouds.Bedrock, "bedrock", "eu.anthropic.claude-sonnet-4-6", {}, {}),
    "bedrock with a held key": (clouds.Bedrock, "bedrock", BEDROCK_MODEL, HELD, {}),
    "mantle": (clouds.Mantle, "bedrock-mantle", "anthropic.claude-sonnet-4-6", {}, {}),
    "vertex with a held token": (clouds.Vertex, "vertex", VERTEX_MODEL, HELD, PLACE),
    "foundry": (clouds.Foundry, "foundry", "ours", {}, {"ANTHROPIC_FOUNDRY_API_KEY": TOKENS[0]}),
}


@pytest.fixture(autouse=True)
def keys(dummy_credentials, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", ANTHROPICS)
    monkeypatch.setenv("HELD", TOKENS[0])


def author(url, platform, model="any", **settings):
    flags = {"upstream": url, "platform": platform, "aws_region": REGION, **settings}
    return Author(config.load(flags, {}), model)


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
async def test_the_model_is_asked_on_its_cloud(cloud, upstream, monkeypatch, setup):
    kind, platform, model, settings, variables = setup
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    stand_in = await cloud(kind)
    upstream.will(reply("A policy."))
    answer = await asyncio.to_thread(
        author(stand_in.url, platform, model, **settings).ask, "Write."
    )
    assert (answer.text, answer.usage["output_tokens"]) == ("A policy.", 7)
    (request,) = stand_in.received
    assert kind is not clouds.Mantle or request.headers["anthropic-version"] == "2023-06-01"
    assert not stand_in.refusals and ANTHROPICS not in str(list(request.headers.values()))


@pytest.mark.parametrize(("region", "factor"), [("global", 1), ("us-east5", 1.1)])
async def test_an_answer_is_priced_by_its_region(cloud, upstream, monkeypatch, region, factor):
    for name, value in (PLACE | {"CLOUD_ML_REGION": region}).items():
        monkeypatch.setenv(name, value)
    vertex = await cloud(clouds.Vertex)
    upstream.will(reply("A policy."))
    answer = await asyncio.to_thread(author(vertex.url, "vertex", MODEL, **HELD).ask, "Write.")
    dollars = spending_of_answer(answer.as_turn(MODEL), Prices()).dollars
    listed = (answer.usage["input_tokens"] * 3 + 7 * 15) / 1e6
    assert dollars.exact == pytest.approx(listed * factor)


@pytest.mark.parametrize(
    ("platform", "settings", "said"),
    [
        ("foundry", {}, "ANTHROPIC_FOUNDRY_API_KEY"),
        ("vertex", HELD, "ANTHROPIC_VERTEX_PROJECT_ID"),
        ("anthropic-google", {}, "not supported"),
    ],
)
def test_what_is_missing_is_named_before_anything_is_sent(platform, settings, said):
    with pytest.raises(UserError, match=said):
        author(refusing_url(), platform, **settings)


@pytest.mark.parametrize("platform", ["bedrock", "vertex"])
def test_a_missing_package_is_named(monkeypatch, platform):
    monkeypatch.setattr("proxy.lab.draft.author.find_spec", lambda name: None)
    with pytest.raises(UserError, match=rf"anthropic\[{platform}\]"):
        author(refusing_url(), platform)


async def test_no_aws_credentials_is_a_clear_error(bedrock, tmp_path):
    """In a process of its own, because the SDK keeps the credentials that it has once found."""
    (tmp_path / "rules.md").write_text("Refund only within 30 days.")
    route = {"UPSTREAM": bedrock.url, "PLATFORM": "bedrock", "AWS_REGION": REGION}
    env = clouds.ISOLATED | {f"THINK_PROXY_{name}": value for name, value in route.items()}
    words = ("policies", "draft", "ours", "--rules", "rules.md", "--model", BEDROCK_MODEL)
    done = await asyncio.to_thread(cli, *words, env=env, cwd=tmp_path)
    assert done.returncode == 2 and "credentials" in done.stderr and "Traceback" not in done.stderr
    assert not bedrock.received
