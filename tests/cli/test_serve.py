"""The real command: signals, workers, replicas and crashes."""

import asyncio
import os
import re
import signal
from pathlib import Path

import aiohttp
import pytest

from tests.support.chat import Chat, outline, post, request, thoughts_in
from tests.support.proxies import cli, served, until
from tests.support.redis import redis_server
from tests.support.replies import call, reply, text, think


def thinking_model(body):
    """Thinks about each question, then answers in words or with a call."""
    history = outline(body)
    if history[-1] != ["noted"]:
        return reply(think(f"{history[0][0]} at {len(history)}"))
    return reply(call()) if len(history) % 8 == 3 else reply(f"Answer {len(history)}.")


async def go_on(chat, words="More"):
    calls = chat.messages and chat.messages[-1]["content"][0]["type"] == "tool_use"
    await (chat.answer_calls() if calls else chat.say(words))


async def replace_workers(proxy):
    pid = proxy.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    for child in children:
        if "spawn_main" in Path(f"/proc/{child}/cmdline").read_text():
            os.kill(int(child), signal.SIGKILL)
    await until(
        lambda: proxy.state_dir.with_name("stderr.txt").read_text().count("starting another") == 2
    )


async def get(url, path):
    return await post(url, None, path=path, method="GET")


async def test_the_start_up_message_says_what_to_do_and_the_upstream_is_never_the_base_url(
    upstream, tmp_path
):
    async with served(upstream.url, tmp_path / "state") as proxy:
        assert f"ANTHROPIC_BASE_URL={proxy.url}" in proxy.banner
        assert "Claude 5 and later" in proxy.banner and "x-think" in proxy.banner
        assert b"<html" in (await get(proxy.admin_url, "/")).data
        taken = cli(
            "serve",
            "--port",
            proxy.url.rpartition(":")[2],
            "--upstream",
            upstream.url,
            "--state-dir",
            tmp_path,
        )
    assert proxy.process.returncode == 0
    assert taken.returncode == 2 and "already in use" in taken.stderr
    assert (
        "to https://api.anthropic.com"
        in cli("check", "--state-dir", tmp_path, env={"ANTHROPIC_BASE_URL": proxy.url}).stdout
    )


@pytest.mark.parametrize("workers", [1, 2])
async def test_sigterm_lets_turns_finish_and_ends_the_rest_with_an_error(
    upstream, tmp_path, workers
):
    env, gate = {"THINK_PROXY_GRACE_SECONDS": "3"}, asyncio.Event()
    upstream.will(
        reply(think("x"), gate=gate, after=2),
        reply("Never.", fault="stall", after=2),
        reply("Done."),
    )
    async with served(upstream.url, tmp_path / "state", "--workers", workers, env=env) as proxy:
        assert (await get(proxy.url, "/readyz")).status == 200
        asking = []
        for count in (1, 2):
            asking.append(asyncio.create_task(post(proxy.url, request("Hi", stream=True))))
            await until(lambda count=count: upstream.active == count)
        proxy.process.terminate()
        while (await get(proxy.url, "/readyz")).status == 200:
            await asyncio.sleep(0.02)
        assert (await get(proxy.url, "/healthz")).status == 200
        gate.set()
        finished, ended = await asyncio.gather(*asking)
        assert await asyncio.wait_for(proxy.process.wait(), 20) == 0
    assert finished.message()["content"] == [text("Done.")]
    assert ended.streamed and "shutting down" in ended.error()["message"]


async def test_workers_share_the_store_the_log_and_the_metrics(upstream, tmp_path):
    upstream.model = thinking_model
    env = {"THINK_PROXY_LOG_FILE_MB": "0.01"}

    async def converse(url, name):
        chat = Chat(url, stream=True)
        for _ in range(3):
            await go_on(chat, name)

    async with served(upstream.url, tmp_path / "state", "--workers", 2, env=env) as proxy:
        await asyncio.gather(*(converse(proxy.url, f"a{n}") for n in range(15)))
        await replace_workers(proxy)
        await asyncio.gather(*(converse(proxy.url, f"b{n}") for n in range(15)))
        metrics = (await get(proxy.admin_url, "/metrics")).data.decode()
    counts = dict(re.findall(r"^think_proxy_(\w+)\{mode.*\} (\d+)\.0", metrics, re.MULTILINE))
    expected = {"turns": 90, "rounds": 180, "thoughts": 90, "restored_rounds": 90, "refusals": 0}
    assert {name: int(counts[f"{name}_total"]) for name in expected} == expected
    assert counts["added_latency_seconds_count"] == "90"
    assert 'hidden_tokens_total{kind="output",route="default"} 630.0' in metrics
    assert len(set(proxy.thoughts())) == len(proxy.log("turn")) == 90


async def test_a_conversation_alternates_between_two_replicas(upstream, tmp_path):
    upstream.model = thinking_model
    with redis_server(tmp_path) as (url, _):
        async with (
            served(upstream.url, tmp_path / "one", env={"THINK_PROXY_STORE": url}) as one,
            served(upstream.url, tmp_path / "two", "--store", url) as two,
        ):
            chat = Chat("")
            for replica in (one, two) * 3:
                chat.url = replica.url
                await go_on(chat, "Hi")
    assert thoughts_in(upstream.seen[-1]) == [f"Hi at {n}" for n in range(1, 24, 4)]
    assert len(one.thoughts()) == len(two.thoughts()) == 3


async def test_every_reply_received_before_kill_9_is_restored_and_logged(upstream, tmp_path):
    upstream.model = thinking_model

    async def converse(chat, name):
        try:
            for _ in range(40):
                await go_on(chat, name)
        except aiohttp.ClientError:
            chat.messages.pop()

    async with served(upstream.url, tmp_path / "state") as proxy:
        chats = {f"c{n}": Chat(proxy.url, stream=n % 2 == 0) for n in range(24)}
        load = asyncio.gather(*(converse(chat, name) for name, chat in chats.items()))
        await until(lambda: all(len(chat.messages) > 4 for chat in chats.values()))
        proxy.process.kill()
        await load
    async with served(upstream.url, tmp_path / "state") as proxy:
        logged = set(proxy.thoughts())
        for name, chat in chats.items():
            expected = [f"{name} at {1 + 4 * n}" for n in range(len(chat.messages) // 2)]
            chat.url = proxy.url
            await go_on(chat)
            assert thoughts_in(upstream.seen[-2]) == expected and logged >= set(expected)


async def test_a_new_worker_has_the_last_good_config_and_policy(upstream, tmp_path):
    upstream.model = thinking_model
    (config := tmp_path / "config.toml").write_text('policies = "."')
    (policy := tmp_path / "mine.md").write_text("Mine.")
    async with served(
        upstream.url, tmp_path / "state", "--workers", 2, "--config", config
    ) as proxy:
        config.write_text('policies = "."\npolicy = "mine"\nlog_thoughts = false')
        await until(lambda: "reloaded" in (tmp_path / "stderr.txt").read_text())
        policy.write_text("+++")
        await replace_workers(proxy)
        await Chat(proxy.url).say("Hi")
    assert [block["text"] for block in upstream.seen[0]["system"]] == ["Mine."]
    assert proxy.thoughts() == [None]
