import asyncio
from contextlib import nullcontext
from datetime import UTC, datetime

import pytest

from tests.support.chat import Chat, outline
from tests.support.proxies import cli
from tests.support.redis import redis_server
from tests.support.replies import call, reply, think


@pytest.mark.parametrize("by", ["conversation", "age"])
@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_purge_empties_log_and_store_while_the_proxy_runs(
    start, upstream, tmp_path, by, store
):
    with redis_server(tmp_path) if store == "redis" else nullcontext(("", None)) as (url, _):
        proxy, chats = await start(store=url, log_file_mb=0.0015), {}
        for name in ("first", "first too"):
            await asyncio.sleep(0.01)
            moment = datetime.now(UTC).isoformat()
            upstream.will(reply(think(f"<{name}>")), reply("Sure."))
            chats[name] = Chat(proxy.url, {"x-think-conversation": name})
            await chats[name].say(name)
        which = ["--conversation", "first"] if by == "conversation" else ["--older-than", moment]
        done = cli("purge", "--state-dir", proxy.state_dir, "--store", url, *which)
        assert "2 lines" in done.stdout and "1 record " in done.stdout
        assert not any(b"<first>" in path.read_bytes() for path in proxy.state_dir.iterdir())
        for name, chat in chats.items():
            upstream.will(reply("Bye."))
            await chat.say("More")
            assert ([f"think: <{name}>"] in outline(upstream.seen[-1])) == (name != "first")
    assert proxy.thoughts() == ["<first too>"] and len(proxy.log("turn")) == 3


def test_purge_needs_to_be_told_what(tmp_path):
    for arguments in ([], ["--conversation", ""], ["--older-than", "soon"]):
        assert cli("purge", "--state-dir", tmp_path, *arguments).returncode == 2


async def test_a_newer_thought_outlives_a_purge_of_the_call_before_it(proxy, upstream):
    upstream.will(reply(call()), reply(think("newer")), reply("Found it."), reply("Bye."))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    moment = datetime.now(UTC).isoformat()
    await chat.answer_calls()
    assert "1 line " in cli("purge", "--state-dir", proxy.state_dir, "--older-than", moment).stdout
    await chat.say("Thanks")
    assert ["think: newer"] in outline(upstream.seen[-1])
