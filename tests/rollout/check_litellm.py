"""The recipe in docs/rollout.md, run as it is written. `LITELLM` may name the gateway's program."""

import asyncio
import json
import os
import re
import socket
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.gateways import contestants
from tests.rollout.test_split import model, tell
from tests.support.chat import outline, post
from tests.support.proxies import KEY, ROOT, clean_environment, cli, until
from tests.support.redis import free_port

LITELLM = Path(os.environ.get("LITELLM") or contestants.LITELLM)
SECTION = (ROOT / "docs/rollout.md").read_text().split("## Behind LiteLLM")[1].split("\n## ")[0]
RECIPE = dict(re.findall(r"^```(\w+)\n(.*?)^```", SECTION, re.M | re.S))
GATEWAY_KEY = contestants.LITELLM_ENVIRONMENT["LITELLM_MASTER_KEY"]
SPLIT = 'think = "off"\nsplit = { "tool:retail" = 1 }\n'


def environment(folder, **more):
    quiet = contestants.LITELLM_ENVIRONMENT | {"AWS_EC2_METADATA_DISABLED": "true"}
    return clean_environment(HOME=str(folder), PYTHONDONTWRITEBYTECODE="1", **quiet, **more)


@asynccontextmanager
async def gateway(config, proxy, folder):
    assert "http://127.0.0.1:8787" in config
    port = free_port()
    (file := folder / f"{port}.yaml").write_text(config.replace("http://127.0.0.1:8787", proxy.url))
    flags = ["--config", str(file), "--host", "127.0.0.1", "--port", str(port)]
    env = environment(folder, ANTHROPIC_API_KEY=KEY)
    process = await asyncio.create_subprocess_exec(LITELLM, *flags, cwd=folder, env=env)

    def is_up():
        assert process.returncode is None, "LiteLLM did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        await until(is_up, 180)
        yield f"http://127.0.0.1:{port}"
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def ask(url, *messages, headers=None, **fields):
    roles = ["user", "assistant"] * len(messages)
    said = [{"role": role, "content": text} for role, text in zip(roles, messages, strict=False)]
    headers = {"x-api-key": None, "Authorization": f"Bearer {GATEWAY_KEY}"} | (headers or {})
    body = {"model": "claude", "messages": said, **fields}
    return await post(url, body, headers, path="/v1/chat/completions")


def billed(turn):
    return sum(count for name, count in turn["usage"].items() if name != "output_tokens")


async def test_the_recipe(start, upstream, tmp_path):
    upstream.model = model
    proxy = await start(SPLIT + RECIPE["toml"])
    async with gateway(RECIPE["yaml"], proxy, tmp_path) as url:
        env = environment(tmp_path, OPENAI_BASE_URL=url, OPENAI_API_KEY=GATEWAY_KEY)
        program = RECIPE["python"] + "print(reply.model_dump_json())"
        client = await asyncio.create_subprocess_exec(
            LITELLM.with_name("python"), "-c", program, env=env, stdout=asyncio.subprocess.PIPE
        )
        reply = json.loads((await client.communicate())[0])
        [turn] = proxy.log("turn")
        assert (turn["conversation"], turn["arm"]) == ("ticket-1042", "tool:retail")
        message = reply["choices"][0]["message"]
        assert (message["content"], message["tool_calls"]) == ("Right.", None)
        assert reply["usage"]["prompt_tokens"] == billed(turn) and turn["hidden_rounds"] == 1

        # After a rollback it keeps its arm and its thought, and a new one gets neither.
        (tmp_path / "config.toml").write_text("split = { off = 100 }\n" + RECIPE["toml"])
        named = {"x-think-conversation": "ticket-1042"}
        streamed = await ask(url, "Where is my order?", "Right.", "Ok?", headers=named, stream=True)
        assert streamed.status == 200 and b"Check the rules" not in streamed.data
        assert ["think: Check the rules."] in outline(upstream.bodies[-2])
        await ask(url, "Hello", headers={"x-think-conversation": "ticket-1043"})
        assert [turn["arm"] for turn in proxy.log("turn")] == ["tool:retail"] * 2 + ["off"]
        assert (await ask(url, "Hello", headers=named | {"x-think": "off"})).status == 403

    await tell(proxy, "ticket-1042")
    found = json.loads(cli("report", "--json", "--state-dir", proxy.state_dir).stdout)
    assert [(arm["conversations"], arm["successes"]) for arm in found["arms"]] == [(1, 0), (1, 1)]


async def test_without_the_recipes_settings(start, upstream, tmp_path):
    upstream.model = model
    proxy = await start(SPLIT)
    async with gateway(RECIPE["yaml"].split("general_settings")[0], proxy, tmp_path) as url:
        await ask(url, "Hello", headers={"x-think-conversation": "ticket-1042"})
        assert proxy.notes() == ["no_arm"]
        for dropped in ("ann@example.com", "4155550123"):
            await ask(url, "Hello", user=dropped)
            assert proxy.notes() == ["no_arm"]
        answer = await ask(url, "Hello", user="ticket-1042")
    turn = proxy.log("turn")[-1]
    assert turn["arm"] == "tool:retail"
    assert json.loads(answer.data)["usage"]["prompt_tokens"] < billed(turn)
    await tell(proxy, None, user_id="ticket-1042")
    found = json.loads(cli("report", "--json", "--state-dir", proxy.state_dir).stdout)
    assert found["arms"][0]["successes"] == 1
