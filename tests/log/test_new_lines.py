"""Lines with the fields that older lines lack. Their version is still 1.

`formats/thoughts-1-content.jsonl` was written by `play`, against a scripted upstream.
"""

import json
import re

import pytest

from proxy.core.turn.entry import TurnEntry, parse
from proxy.core.wire import notes
from tests.support.chat import Chat
from tests.support.proxies import ROOT, cli, until
from tests.support.replies import call, reply, think

STORED = ROOT / "tests/formats"


@pytest.fixture
def careful(tmp_path):
    (folder := tmp_path / "policies").mkdir()
    (folder / "careful.md").write_text('+++\ncheck_before = ["cancel"]\n+++\nCheck first.')
    return {"policies": folder, "policy": "careful"}


async def play(proxy, upstream):
    counts = {
        "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200},
        "output_tokens_details": {"thinking_tokens": 4},
    }
    upstream.will(
        reply(call("cancel", "toolu_1", trip="WRONG1"), usage=counts),
        reply(think("That is the other trip."), call("cancel", "toolu_2", trip="ZFA04Y")),
        reply("It could not be cancelled."),
    )
    headers = {"x-think-conversation": "ann@example.com"}
    tools = [{"name": "cancel", "input_schema": {"type": "object"}}]
    chat = Chat(proxy.url, headers, tools=tools, metadata={"user_id": "u-17"})
    await chat.say("Cancel ZFA04Y, and tell ann@example.com.")
    result = {"type": "tool_result", "tool_use_id": "toolu_2", "content": "flown", "is_error": True}
    await chat.say([result])
    await until(lambda: len(proxy.log("turn")) == 2)


@pytest.mark.parametrize("on", [False, True])
async def test_a_held_calls_arguments_are_content(start, upstream, careful, on):
    await play(proxy := await start(log_content=on, **careful), upstream)
    turn = proxy.log("turn")[0]
    held = {"type": "tool_call", "name": "cancel", "id": "toolu_1"}
    [check] = [each for each in turn["guards"] if each["round"] == 1]
    assert check["call"].items() >= held.items()
    assert check["call"].get("text") == ('{"trip":"WRONG1"}' if on else None)
    assert (check["outcome"], check["next"]) == ("held", "changed")
    if on:  # the caller never got the held call
        assert [part["id"] for part in turn["content"]["output"]] == ["toolu_2"]
    else:
        assert "ZFA04Y" not in json.dumps(turn)


async def test_a_new_line_has_every_released_field_with_its_type(start, upstream, careful):
    await play(proxy := await start(log_content=True, **careful), upstream)
    for old in map(json.loads, (STORED / "thoughts-1.jsonl").read_bytes().splitlines()):
        new = proxy.log(old["event"])[0]
        assert new["v"] == 1 and old.keys() <= new.keys()
        assert all(type(new[key]) is type(old[key]) for key in old if old[key] and new[key])


def test_a_released_line_reads_as_having_none_of_them():
    entries = map(parse, (STORED / "thoughts-1.jsonl").read_bytes().splitlines())
    turns = [entry for entry in entries if isinstance(entry, TurnEntry)]
    assert turns and all(len(turn.round_details) == turn.rounds for turn in turns)
    assert {(t.content, t.guards, t.thinking_tokens) for t in turns} == {(None, (), None)}


def test_the_stored_lines_read(tmp_path):
    data = (STORED / "thoughts-1-content.jsonl").read_bytes()
    _, first, second = map(parse, data.splitlines())
    assert first.round_details[0].usage["cache_creation"]["ephemeral_1h_input_tokens"] == 200
    assert (first.thinking_tokens, first.content.user_id) == (4, "u-17")
    assert second.tool_errors == ("cancel",)
    (tmp_path / "thoughts.jsonl").write_bytes(data)
    shown = cli("tail", "--transcript", "ann@example.com", "--state-dir", tmp_path).stdout
    assert "User: Cancel ZFA04Y, and tell [redacted]" in shown
    assert 'Held call to cancel: {"trip":"WRONG1"}' in shown and "Error from cancel: flown" in shown


async def test_purge_takes_content_by_either_name(start, upstream, careful):
    proxy = await start(r"redact = ['\S+@\S+']", log_content=True, **careful)
    for name in (lambda: "ann@example.com", lambda: proxy.log("turn")[0]["conversation"]):
        await play(proxy, upstream)
        said = cli("purge", "--conversation", name(), "--state-dir", proxy.state_dir).stdout
        assert "3 lines" in said and "Deleted 0" not in said
        assert "ZFA04Y" not in (proxy.state_dir / "thoughts.jsonl").read_text()


async def test_tail_shows_a_stopped_reply_and_the_hand_over(start, upstream, tmp_path):
    (tmp_path / "guards.toml").write_text(
        'give_up = "One moment."\nhand_over = { tool = "human", input = {} }\n'
        '[[guard]]\nname = "true"\non = "reply"\nrequire = "reply != \'Done.\'"\nsay = "Not so."'
    )
    proxy = await start(guards=tmp_path / "guards.toml", log_content=True)
    upstream.model = lambda _: reply("Done.")
    await Chat(proxy.url, tools=[{"name": "human", "input_schema": {"type": "object"}}]).say("Hi")
    shown = cli("tail", "--state-dir", proxy.state_dir).stdout
    assert "Stopped reply: Done.\nGuard true: Not so.\nThen: the model said the same again" in shown
    assert "Then: the proxy gave up\nAgent: One moment.\nCall to human: {}\n" in shown
    assert "Unsent" not in shown


def test_the_manual_lists_the_code_of_every_note():
    page = (ROOT / "docs/log.md").read_text().partition("## Notes")[2]
    texts = [text for name, text in vars(notes).items() if name.isupper()]
    assert set(re.findall("`([a-z_]+)`", page)) == {text.partition(":")[0] for text in texts}
