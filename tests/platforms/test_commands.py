"""`run`, `compare`, `check` and the config, with a cloud as the upstream."""

import asyncio
import json
import re
import sys

import pytest

from proxy import config
from proxy.cli import options
from proxy.config.clouds import CLOUDS
from proxy.core.policy.routes import Route
from proxy.errors import UserError
from tests.platforms.calls import BEDROCK_MODEL, SIGNING, body
from tests.support import clouds
from tests.support.chat import outline, post, request
from tests.support.ports import refusing_url
from tests.support.proxies import ROOT, Running, cli
from tests.support.replies import Raw, reply, think

AWS = clouds.ISOLATED | clouds.AWS_KEYS | {"AWS_DEFAULT_REGION": clouds.REGION}
SIGNS = ("--platform", "bedrock", "--auth", "aws", "--aws-region", clouds.REGION)
#: An app that knows nothing of the proxy. Were its endpoint not set, it would stop at once.
APP = f"""
import json, os, sys, boto3
assert os.environ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"].startswith("http://127.0.0.1:")
reply = boto3.client("bedrock-runtime").invoke_model(modelId={BEDROCK_MODEL!r}, body=sys.argv[1])
print(json.load(reply["body"])["content"][0]["text"])
"""


async def test_run_makes_a_key_and_a_later_run_finds_the_rounds(bedrock, upstream, tmp_path):
    upstream.will(reply(think("x")), reply("Hello."), reply("Bye."))
    run = ["run", "--upstream", bedrock.url, "--state-dir", tmp_path, *SIGNS, "--"]
    later = body("Hi", {"role": "assistant", "content": "Hello."}, "More")
    for sent, said in ((body("Hi"), "Hello.\n"), (later, "Bye.\n")):
        command = [sys.executable, "-c", APP, json.dumps(sent)]
        done = await asyncio.to_thread(cli, *run, *command, env=AWS)
        assert (done.stdout, done.stderr) == (said, "")
    assert outline(upstream.seen[-1])[1] == ["think: x"] and bedrock.refusals == []


async def test_run_ends_by_saying_that_calls_got_no_thinking(bedrock, tmp_path):
    bedrock.will(Raw(b"{}"), Raw(b"{}"))
    converse = f"boto3.client('bedrock-runtime').converse(modelId={BEDROCK_MODEL!r})\n"
    app = APP.partition("reply =")[0] + converse * 2 + "print('done', file=sys.stderr)"
    run = ["run", "--upstream", bedrock.url, "--state-dir", tmp_path, *SIGNS, "--"]
    done = await asyncio.to_thread(cli, *run, sys.executable, "-c", app, env=AWS)
    own, warning = done.stderr.splitlines()
    assert (done.returncode, own) == (0, "done") and "relayed_only" in warning


@pytest.mark.parametrize("platform", ["bedrock-mantle", "foundry"])
async def test_no_route_takes_a_commands_cloud_key_to_anthropic(start, upstream, platform):
    toml = '[routes.own]\nmodels = ["*"]\nplatform = "anthropic"'
    proxy = await start(toml, platform=platform)
    (variable,) = CLOUDS[platform].url_variables
    route = Route(upstream=upstream.url, platform=platform)
    answer = await post(options.client_environment(proxy.url, route)[variable], request("Hi"))
    assert answer.status == 400 and not upstream.received

    gateway = Route(upstream=f"{upstream.url}/claude", platform=platform)
    assert options.client_environment(proxy.url, gateway)[variable] == proxy.url


async def test_compare_counts_a_trial_on_bedrock(bedrock, upstream, tmp_path):
    upstream.will(reply(think("x")), reply("Hello."))
    (tmp_path / "tasks.txt").write_text("one\n")
    flags = [
        "--tasks",
        "tasks.txt",
        "--trials",
        1,
        "--arm",
        "tool",
        "--json",
        "--state-dir",
        "state",
    ]
    (tmp_path / "app.py").write_text(APP.replace("sys.argv[1]", repr(json.dumps(body()))))
    command = ["compare", *flags, "--upstream", bedrock.url, *SIGNS]
    command += ["--", sys.executable, "app.py", "{task}"]
    env = AWS | {"PYTHONPATH": str(ROOT)}
    done = await asyncio.to_thread(cli, *command, env=env, cwd=tmp_path)
    assert json.loads(done.stdout)["tokens_spent"] == 254, done.stderr
    assert Running("", tmp_path / "state").thoughts() == ["x"]


@pytest.mark.parametrize(
    ("route", "names"),
    [
        (Route(), []),
        (Route(upstream="https://gateway.example"), []),
        (Route(upstream="https://gateway.example", platform="vertex"), ["VERTEX"]),
        (Route(upstream="https://bedrock-runtime.us-east-1.amazonaws.com"), ["BEDROCK"]),
        (Route(upstream="https://bedrock-mantle.us-east-1.api.aws"), ["BEDROCK_MANTLE"]),
        (Route(upstream="https://ours.services.ai.azure.com/anthropic"), ["FOUNDRY"]),
    ],
)
def test_only_the_upstreams_own_clients_are_pointed_at_the_proxy(monkeypatch, route, names):
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_RESOURCE", "ours")
    monkeypatch.setenv("CLAUDE_CODE_USE_VERTEX", "1")
    environment = options.client_environment("http://proxy", route)
    assert re.findall(r"ANTHROPIC_(\w+)_BASE_URL", " ".join(environment)) == names
    assert ("ANTHROPIC_FOUNDRY_RESOURCE" in environment) == (names != ["FOUNDRY"])
    assert len(options.bypass_warnings(route)) == (names != ["VERTEX"])


async def test_check_says_which_upstreams_answer(upstream, bedrock, tmp_path):
    toml = f'upstream = "{upstream.url}"\n[routes.aws]\nupstream = "{bedrock.url}"\n{SIGNING}'
    (file := tmp_path / "c.toml").write_text(toml)
    check = ["check", "--connect", "--config", file, "--state-dir", tmp_path / "state"]
    done = await asyncio.to_thread(cli, *check, env=AWS | {"TICKETS": "a"})
    assert done.returncode == 0 and done.stdout.count("the upstream answers") == 2
    assert [each.method for each in upstream.received + bedrock.received] == ["GET", "GET"]

    file.write_text(toml + f'[routes.dead]\nupstream = "{refusing_url()}"')
    upstream.will(Raw(b"", status=502))
    done = await asyncio.to_thread(cli, *check, env=clouds.ISOLATED | {"TICKETS": "a"})
    assert done.returncode == 2 and "for: default, aws, dead" in done.stderr
    for said in ("status 502", "found no AWS credentials", "route dead: cannot reach"):
        assert said in done.stdout


SIGNING_ROUTE = '[routes.b]\nupstream = "http://b"\nauth = "aws"'
BEDROCK = 'upstream = "https://bedrock-runtime.us-east-1.amazonaws.com"\n'


@pytest.mark.parametrize(
    ("toml", "said"),
    [
        ('platform = "azure"', "Use one of: anthropic, bedrock"),
        ('platform = "vertex"', "platform is vertex, but the upstream is Anthropic's API"),
        ('aws_region = "Ireland"', "Use an AWS region"),
        (SIGNING, "would send AWS credentials to Anthropic's API"),
        ('auth = "aws"\nupstream = "http://gateway"', "needs aws_region"),
        (BEDROCK + SIGNING, "aws_region is eu-west-1, but the upstream is in us-east-1"),
        (BEDROCK + 'auth = "aws"\napi_key_env = "A"', "Keep one"),
        (f'{SIGNING}upstream = "http://a"\n{SIGNING_ROUTE}', "route b: auth"),
    ],
)
def test_settings_that_do_not_go_together(tmp_path, toml, said):
    (file := tmp_path / "c.toml").write_text(toml)
    with pytest.raises(UserError, match=said):
        config.load({"config": file}, {})


def test_vertexs_upstream_may_end_in_v1():
    loaded = config.load({"upstream": "https://aiplatform.googleapis.com/v1/"}, {})
    assert loaded.routes["default"].upstream == "https://aiplatform.googleapis.com"
