"""Routes with `auth = "aws"`, and what happens to callers' own signatures."""

import asyncio
import json
import subprocess
import sys

import anthropic
import pytest

from proxy.errors import UserError
from proxy.server import settings
from tests.platforms.calls import (
    BEDROCK_MODEL,
    SDK_MODEL,
    SIGNING,
    TICKET,
    bearer,
    body,
    invoke,
    message,
)
from tests.support import clouds
from tests.support.chat import outline, post
from tests.support.clouds import ACCESS_KEY, REGION, SECRET_KEY, SESSION_TOKEN, TOKENS
from tests.support.proxies import ROOT, clean_environment, until
from tests.support.replies import Raw, reply, text, think

HELLO = {"model": SDK_MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}


def signing_client(url):
    keys = {"aws_access_key": ACCESS_KEY, "aws_secret_key": SECRET_KEY}
    return anthropic.AsyncAnthropicBedrock(
        base_url=url, aws_region=REGION, aws_session_token=SESSION_TOKEN, max_retries=0, **keys
    )


def written(proxy):
    files = [path.read_bytes() for path in proxy.state_dir.rglob("*") if path.is_file()]
    return b"".join(files) + "".join(proxy.reports).encode()


async def test_the_stand_in_tells_a_good_signature_from_one_that_passed_the_proxy(
    start, bedrock, upstream
):
    upstream.will(reply("Hello."))
    async with signing_client(bedrock.url) as client:
        await client.messages.create(**HELLO)
    proxy = await start(url=bedrock.url, think="off")
    async with signing_client(proxy.url) as client:
        with pytest.raises(anthropic.PermissionDeniedError, match="does not match"):
            await client.messages.create(**HELLO)
    assert 'Set auth = "aws"' in proxy.reports[0]


async def test_a_signed_request_that_would_change_gets_the_fix(start, bedrock):
    proxy = await start(url=bedrock.url)
    async with signing_client(proxy.url) as client:
        with pytest.raises(anthropic.BadRequestError, match=r"Set auth = \W+aws"):
            await client.messages.create(**HELLO)
    assert not bedrock.received and proxy.log("turn")[0]["error"]["status"] == 400


async def test_the_route_signs_only_for_a_proxy_key(start, bedrock):
    proxy = await start(SIGNING, url=bedrock.url)
    answer = await invoke(proxy.url, False, headers=bearer(TOKENS[0]))
    assert (answer.status, answer.headers["x-amzn-errortype"]) == (401, "AccessDeniedException")
    async with signing_client(proxy.url) as client:
        with pytest.raises(anthropic.AuthenticationError, match="/proxy-key/KEY"):
            await client.messages.create(**HELLO)
    assert not bedrock.received
    await post(proxy.url, None, {"x-api-key": None}, "/", "HEAD")
    assert not {"Authorization", "X-Amz-Security-Token"} & set(bedrock.received[0].headers)


async def test_a_key_in_the_url_counts_only_on_a_route_that_takes_it(start, bedrock, upstream):
    proxy = await start(f"[routes.signs]\n{SIGNING}", url=bedrock.url)
    upstream.will(reply("Hello."), reply(think("x")), reply("Hello."), reply("Bye."))
    assert (await invoke(f"{proxy.url}/proxy-key/{TICKET}/r/signs", False)).status == 200
    assert (await invoke(f"{proxy.url}/r/signs/proxy-key/wrong", False)).status == 401
    # `run` puts a new key in the URL each time, which must not change other routes' owners.
    await invoke(f"{proxy.url}/proxy-key/one", False)
    history = body("Hi", {"role": "assistant", "content": "Hello."}, "More")
    await invoke(f"{proxy.url}/proxy-key/two", False, history)
    assert outline(upstream.seen[-1])[1] == ["think: x"]
    assert TICKET.encode() not in written(proxy)


@pytest.mark.parametrize(
    ("method", "path", "data"),
    [
        ("GET", "/inference-profiles?type=SYSTEM_DEFINED&after=a:b%2Fc&empty", None),
        ("POST", f"/model/{BEDROCK_MODEL}/converse", b"x" * 3_000_000),
        ("POST", f"/model/{BEDROCK_MODEL}/invoke", b"{}"),
    ],
    ids=["query", "large", "off"],
)
async def test_relayed_calls_are_signed_too(start, bedrock, method, path, data):
    proxy = await start(SIGNING, url=bedrock.url, think="off")
    bedrock.will(Raw(b"as it is"))
    headers = bearer(TICKET) | {"X-Amzn-Bedrock-Trace": "ENABLED", "X-Amz-Content-SHA256": "stale"}
    answer = await post(proxy.url, data, headers, path, method)
    assert (answer.data, bedrock.received[0].data) == (b"as it is", data or b"")


async def test_aws_secrets_appear_nowhere(start, bedrock, upstream):
    proxy = await start(SIGNING, url=bedrock.url)
    upstream.will(reply(think(f"env has {SECRET_KEY} and {SESSION_TOKEN}")), reply("Hello."))
    told = [(await invoke(proxy.url, False, headers=bearer(TICKET))).data]
    # AWS repeats the signed headers when it disagrees about a signature.
    echo = json.dumps({"message": f"x-amz-security-token:{SESSION_TOKEN}"})
    for mode in ("on", "off"):
        for spelling in (echo, echo.replace("/", r"\/")):
            bedrock.will(Raw(spelling.encode(), status=403))
            answer = await invoke(proxy.url, False, headers=bearer(TICKET) | {"x-think": mode})
            assert json.loads(answer.data) == {"message": "x-amz-security-token:[credential]"}
    await until(lambda: len(proxy.log("turn")) == 5)
    everything = written(proxy) + b"".join(told)
    assert b"env has" in everything
    assert not [secret for secret in clouds.AWS_KEYS.values() if secret.encode() in everything]


HELPER = """
import datetime, json, os, sys, time
folder = sys.argv[1]
open(f"{folder}/asked", "a").write("x")
while not os.path.exists(f"{folder}/go"):
    time.sleep(0.01)
number = os.path.getsize(f"{folder}/asked")
soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=2)
keys = {"AccessKeyId": f"ASIADUMMY{number}", "SecretAccessKey": f"dummy-secret-{number}"}
print(json.dumps({"Version": 1, "Expiration": soon.isoformat(), **keys}))
"""


@pytest.fixture
def helper(monkeypatch, tmp_path):
    """Make this script the only source of AWS credentials."""

    def use(source):
        for name in clouds.AWS_KEYS:
            monkeypatch.delenv(name)
        (tmp_path / "helper.py").write_text(source)
        command = f"{sys.executable} -S {tmp_path / 'helper.py'} {tmp_path}"
        (tmp_path / "aws").write_text(
            f"[default]\ncredential_process = {command}\n" if source else ""
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))

    return use


async def test_credentials_are_refreshed_while_others_are_served(
    start, bedrock, upstream, helper, tmp_path
):
    helper(HELPER)
    bedrock.secrets = {f"ASIADUMMY{n}": (f"dummy-secret-{n}", None) for n in range(1, 20)}
    proxy = await start(SIGNING, url=bedrock.url)
    upstream.will(reply(think("x")), reply("Hello."), reply("Bye."))
    turn = asyncio.create_task(invoke(proxy.url, True, headers=bearer(TICKET)))
    try:
        await until((tmp_path / "asked").exists)
        assert (await post(proxy.url, None, path="/healthz", method="GET")).status == 200
    finally:
        (tmp_path / "go").touch()
    content = message(await turn)["content"]
    assert content == [text("Hello.")]
    history = body("Hi", {"role": "assistant", "content": content}, "More")
    await invoke(proxy.url, True, history, bearer(TICKET))
    assert outline(upstream.seen[-1])[1] == ["think: x"]
    used = {each.headers["Authorization"].partition("/")[0] for each in bedrock.received}
    assert (len(used), bedrock.refusals) == (3, [])


@pytest.mark.parametrize(
    ("source", "said"),
    [("", "found no AWS credentials"), ("raise SystemExit('hunter2')", "CredentialRetrievalError")],
)
async def test_missing_credentials_are_named(start, bedrock, helper, source, said):
    helper(source)
    proxy = await start(SIGNING, url=bedrock.url)
    answer = await invoke(proxy.url, False, headers=bearer(TICKET))
    assert answer.status == 502 and said in json.loads(answer.data)["message"]
    assert b"hunter2" not in answer.data + written(proxy)


async def test_a_signing_route_needs_proxy_keys_and_the_extra(start, monkeypatch):
    with pytest.raises(UserError, match="Set proxy_key_env"):
        await start(auth="aws", aws_region=REGION)
    monkeypatch.setattr(settings, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install 'botocore"):
        await start(SIGNING)


def test_serving_does_not_import_botocore():
    code = "import sys, proxy.cli.serve, proxy.cli.run; sys.exit('botocore' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=clean_environment(), cwd=ROOT, check=True)
