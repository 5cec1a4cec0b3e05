"""`purge` and `tail` find a conversation by the name that its app gave it."""

import pytest

from tests.support.chat import post, request
from tests.support.proxies import cli, until
from tests.support.replies import reply, think


@pytest.mark.parametrize("config", ["", "redact = ['ann']"])
async def test_a_name_that_was_cut_is_found_by_its_whole_form(start, upstream, config):
    proxy, name = await start(config), "ann/" + "n" * 250
    upstream.will(reply(think("A private matter.")), reply("Hi."))
    await post(proxy.url, request("Hi"), {"x-think-conversation": name})
    await until(lambda: proxy.log("turn"))
    flags = ("--conversation", name, "--state-dir", proxy.state_dir)
    assert "A private matter." in cli("tail", *flags).stdout
    assert cli("purge", *flags).stdout.splitlines() == [
        "Deleted 2 lines from the log.",
        "Deleted 1 record from the store.",
    ]


async def test_a_transcript_does_not_ask_for_a_flag_that_is_on(start):
    proxy = await start("log_content = true")
    await post(proxy.url, request("Hi"), {"x-think-conversation": "c", "x-think-policy": "nope"})
    await until(lambda: proxy.log("turn"))
    shown = cli("tail", "--transcript", "c", "--state-dir", proxy.state_dir)
    assert "error 400" in shown.stdout and shown.stderr == ""
