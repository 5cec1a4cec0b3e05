"""The simulated cache keeps the API's rules, and the replay gets a bill from a real proxy."""

import json

import pytest

from benchmarks.bill.__main__ import APPS
from benchmarks.bill.cache import BadRequest, PromptCache, count_tokens
from benchmarks.bill.made_up import made_up
from benchmarks.bill.replay import App, Guarding, Replay
from benchmarks.bill.tau import read_tau, read_tools
from proxy.errors import UserError
from tests.support.proxies import SHARED, needs_shared

MARK = {"cache_control": {"type": "ephemeral"}}


def text(tokens, letter="a"):
    block = {"type": "text", "text": letter * (tokens * 4 - 25)}
    assert count_tokens(block) == tokens
    return block


SYSTEM, SAID = text(2000), text(10)


def use(cache, *blocks, system=SYSTEM, **fields):
    """The tokens that were fresh, written and read."""
    messages = [{"role": "user", "content": list(blocks)}]
    request = {"model": "m", "system": [system], "messages": messages} | fields
    return tuple(cache.use(request).values())


@pytest.fixture
def warm():
    cache = PromptCache()
    assert use(cache, SAID | MARK, SAID, system=SYSTEM | MARK) == (10, 2010, 0)
    return cache


def test_nothing_is_read_without_a_marker(warm):
    assert use(warm, SAID) == (2010, 0, 0)


def test_only_the_prefix_at_a_marker_is_stored():
    cache = PromptCache()
    use(cache, SAID | MARK)
    assert use(cache, text(10, "b") | MARK) == (0, 2010, 0)


@pytest.mark.parametrize(("added", "counts"), [(19, (0, 190, 2010)), (20, (0, 2210, 0))])
def test_a_marker_checks_twenty_positions(warm, added, counts):
    assert use(warm, *[SAID] * added, SAID | MARK) == counts


@pytest.mark.parametrize(("tokens", "counts"), [(1013, (1023, 0, 0)), (1014, (0, 1024, 0))])
def test_a_short_prefix_is_not_stored(tokens, counts):
    assert use(PromptCache(), SAID | MARK, system=text(tokens)) == counts


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ({}, 2010),
        ({"system": dict(reversed(SYSTEM.items()))}, 2010),
        ({"messages": [{"role": "user", "content": SAID["text"]}], **MARK}, 2010),
        ({"tool_choice": {"type": "none"}}, 2000),
        ({"thinking": {"type": "adaptive"}}, 2000),
        ({"system": text(2000, "b")}, 0),
        ({"tools": [{"name": "new"}]}, 0),
        ({"model": "other"}, 0),
    ],
)
def test_a_change_spoils_all_that_follows(warm, change, read):
    assert use(warm, SAID | MARK, **change)[2] == read


def test_key_order_in_a_tool_s_input_matters(warm):
    call = {"type": "tool_use", **MARK}
    use(warm, call | {"input": {"a": 1, "b": 2}})
    assert use(warm, call | {"input": {"a": 1, "b": 2}})[2] > 2000
    assert use(warm, call | {"input": {"b": 2, "a": 1}})[2] == 2000


def test_an_entry_lives_five_minutes_from_its_last_use(warm):
    for seconds, read in [(299, 2010), (299, 2010), (300, 0)]:
        warm.now += seconds
        assert use(warm, SAID | MARK)[2] == read


def test_bad_markers_are_refused(warm):
    use(warm, *[SAID | MARK] * 4)
    with pytest.raises(BadRequest, match="at most 4"):
        use(warm, *[SAID | MARK] * 4, **MARK)
    for block in ({"type": "thinking", "thinking": "x"}, {"type": "text", "text": ""}):
        with pytest.raises(BadRequest, match="takes no cache marker"):
            use(warm, block | MARK)


@pytest.mark.parametrize(
    ("name", "conversations", "most"),
    [("no caching", 2, 0.66), ("the same, in native mode", 6, 1.05), ("its own markers", 1, 1)],
)
async def test_markers_cut_the_bill_or_hardly_raise_it(name, conversations, most):
    """A replay itself fails on a wrong reply, a lost thought or a wrong sum in `stats`."""
    replay = Replay(made_up(conversations), cold=True)
    on, off = [await replay.through_proxy(APPS[name], cache) for cache in (True, False)]
    assert on.dollars <= most * off.dollars


async def test_stops_and_judges_are_billed_and_the_cache_survives_them():
    replay, app = Replay(made_up(2)), App(markers=True)
    alone = await replay.directly(app)
    bill = await replay.guarded(app, Guarding(wrong_one_in=1, asks=True))
    total = bill.stats["total"]
    assert (total["turns_with_stop"], total["judge_calls"], total["thinking_dollars"]) == (3, 3, 0)
    assert 1 < (bill.dollars - total["judge_dollars"]) / alone.dollars < 1.2


def test_a_tau_file_loses_its_own_think_calls(tmp_path):
    def calls(name, content, **arguments):
        call = {"id": name, "function": {"name": name, "arguments": json.dumps(arguments)}}
        result = {"role": "tool", "tool_call_id": name, "name": name, "content": "ok"}
        return [{"role": "assistant", "content": content, "tool_calls": [call]}, result]

    opening = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Hi"}]
    steps = [*calls("think", "Hm.", thought="Check"), *calls("book", None, seats=2)]
    path = tmp_path / "result.json"
    path.write_text(json.dumps([{"task_id": 7, "traj": opening + steps}]), encoding="utf-8-sig")
    [talk] = read_tau(path)
    kinds = [[block["type"] for block in message["content"]] for message in talk.messages]
    assert kinds == [["text"], ["text", "tool_use"], ["tool_result"]]
    assert (talk.system, talk.thoughts) == ("Rules", {1: ["Check"]})
    assert [tool["name"] for tool in talk.tools] == ["book"]


@pytest.mark.parametrize("content", ["", "7", '{"tasks": []}', '[{"task_id": 0, "traj": []}]'])
def test_another_kind_of_file_is_named(tmp_path, content):
    (path := tmp_path / "other.json").write_text(content)
    with pytest.raises(UserError, match=r"other\.json: no"):
        read_tau(path)


def test_a_tools_file_loses_its_own_think_tool(tmp_path):
    (path := tmp_path / "tools.json").write_text('[{"name": "think"}, {"name": "book"}]')
    assert read_tools(path) == [{"name": "book"}]
    path.write_text('[{"function": {"name": "book"}}]')
    with pytest.raises(UserError, match="each with a name"):
        read_tools(path)


@needs_shared
def test_the_recorded_airline_trials_are_read_whole():
    talks = read_tau(SHARED / "tau/claude-3.7-airline.json")
    thoughts = [thought for talk in talks for each in talk.thoughts.values() for thought in each]
    assert (len(talks), len(thoughts)) == (108, 133)
    assert round(sum(map(len, thoughts)) / len(thoughts)) == 648
