"""A conversation's arm, and its outcome's way into the log, through real sockets."""

import asyncio
import json
import socket
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from proxy import config
from proxy.cli import main
from proxy.cli.serve import _banner
from proxy.core.history.split import draw
from proxy.errors import UserError
from proxy.server.settings import Settings
from proxy.store import StoreError
from tests.guards.shop import CARD
from tests.support.chat import Chat, outline, post, request
from tests.support.proxies import ROOT, until
from tests.support.redis import redis_server
from tests.support.replies import call, error, reply, think

EVEN = 'split = { "tool:retail" = 50, off = 50 }\n'
ALL_TOOL, ALL_OFF = 'split = { "tool:retail" = 1 }\n', "split = { off = 100 }\n"
EMAIL = "redact = ['[\\w.]+@[\\w.]+']\n"


def model(body):
    """It thinks if it can, and does well only then."""
    if not any(tool["name"] == "think" for tool in body.get("tools", ())):
        return reply("Wrong.")
    has_thought = outline(body)[-1] == ["noted"]
    return reply("Right.") if has_thought else reply(think("Check the rules."))


@pytest.fixture(autouse=True)
def scripted(upstream):
    upstream.model = model


@pytest.fixture
def command(capsys, tmp_path):
    """Runs one in this process, beside the proxy. Returns what it printed."""

    async def command(*words, dirs=("state",), status=0):
        flags = [flag for name in dirs for flag in ("--state-dir", str(tmp_path / name))]
        assert await asyncio.to_thread(main, [*map(str, words), *flags]) == status
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return command


def chat(proxy, name, **headers):
    return Chat(proxy.url, {"x-think-conversation": name, **headers})


async def arm_of(talk):
    await talk.say("Hello.")
    return talk.answer.headers.get("x-think-arm")


async def tell(proxy, name, success=True, headers=None, prefix="", **more):
    body = {"conversation": name, "success": success, **more}
    return await post(proxy.url + prefix, body, headers, path="/think/outcomes")


def edit(tmp_path, toml):
    (tmp_path / "config.toml").write_text(toml)


def counts(found):
    return {a["name"]: (a["conversations"], a["labelled"], a["successes"]) for a in found["arms"]}


def stored(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state/turns.db")) as db:
        return [value for (value,) in db.execute("SELECT value FROM records") if b'"arm"' in value]


async def test_two_replicas_on_redis(start, tmp_path, command):
    with redis_server(tmp_path) as (url, _):
        replicas = [await start(EVEN, store=url, state_dir=tmp_path / name) for name in "ab"]
        talks = [chat(replicas[n % 2], f"c{n}") for n in range(80)]
        arms = await asyncio.gather(*map(arm_of, talks))

        # A rollback, and each conversation moves to the other replica.
        edit(tmp_path, ALL_OFF)
        for n, talk in enumerate(talks):
            talk.url = replicas[(n + 1) % 2].url
        assert await asyncio.gather(*map(arm_of, talks)) == arms
        assert [await arm_of(chat(replicas[0], f"new{n}")) for n in range(6)] == ["off"] * 6

        expected = {"off": [6, 0, 0], "tool:retail": [0, 0, 0]}
        for n, (talk, arm) in enumerate(zip(talks, arms, strict=True)):
            is_right = talk.messages[-1]["content"][0]["text"] == "Right."
            assert is_right == (arm == "tool:retail")
            expected[arm][0] += 1
            if n % 8:
                success = is_right != (n % 11 == 0)
                await tell(replicas[n % 2], f"c{n}", not success)
                desk = {"x-api-key": "the-help-desks-own-key"}
                assert (await tell(replicas[n // 2 % 2], f"c{n}", success, desk)).status == 200
                expected[arm][1] += 1
                expected[arm][2] += success

    found = await command("report", "--json", dirs="aba")
    assert counts(found) == {arm: tuple(numbers) for arm, numbers in expected.items()}
    assert (found["winner"], found["warnings"]) == ("tool:retail", [])
    off, tool = found["arms"]
    assert 0 < off["dollars"] < tool["dollars"] and tool["added_dollars"] > 0
    last = (await command("report", dirs="ab")).splitlines()[-1]
    assert last.startswith("tool:retail is better than off: its success rate is ")


async def test_first_turns_that_race_under_different_weights_agree(start, tmp_path, command):
    with redis_server(tmp_path) as (url, _):
        settings = {"a": "tool:retail=1", "b": "off=1"}
        replicas = [
            await start(store=url, state_dir=tmp_path / name, split=split)
            for name, split in settings.items()
        ]
        for n in range(10):
            both = await asyncio.gather(*[arm_of(chat(each, f"c{n}")) for each in replicas])
            assert both[0] == both[1]
    found = await command("report", "--json", dirs="ab")
    assert sum(arm["conversations"] for arm in found["arms"]) == 10 and not found["warnings"]


async def test_an_arm_outlasts_a_restart_a_new_key_and_its_removal(start, stream):
    talk = chat(await start(ALL_TOOL), "c")
    talk.fields["stream"] = stream
    assert await arm_of(talk) == "tool:retail"
    restarted = await start(ALL_OFF)
    talk.url, talk.headers["x-api-key"] = restarted.url, "a-refreshed-token"
    assert await arm_of(talk) == "tool:retail"
    first, second = restarted.log("turn")
    assert (first["weights"], second["weights"]) == ({"tool:retail": 1}, None)
    assert (second["arm"], second["mode"], second["policy"]) == ("tool:retail", "tool", "retail")


async def test_off_is_sent_as_it_came_and_its_usage_and_failures_are_read(start, upstream):
    proxy, body = await start(ALL_OFF), json.dumps(request("Hi"), indent=3).encode()
    await post(proxy.url, body, {"x-think-conversation": "c"})
    upstream.will(error(400, "invalid_request_error"))
    failed = await post(proxy.url, body, {"x-think-conversation": "c"})
    assert upstream.received[0].data == body and failed.headers["x-think-arm"] == "off"
    good, bad = proxy.log("turn")
    assert good["usage"]["output_tokens"] and bad["error"]["type"] == "invalid_request_error"


async def test_a_guard_holds_in_the_off_arm_and_the_report_counts_it(
    start, upstream, tmp_path, command
):
    (tmp_path / "guards.toml").write_text(CARD)
    proxy = await start(ALL_OFF, guards=tmp_path / "guards.toml")
    upstream.will(reply(call("refund_order", order_id="1", card="another")))
    for name in ("breaks the rule", "keeps it"):
        talk = chat(proxy, name)
        assert await arm_of(talk) == "off" and outline(request(*talk.messages))[-1] == ["Wrong."]
    assert (await command("report", "--json"))["arms"][0]["stopped_share"] == 0.5


async def test_who_stays_out(start, tmp_path, command):
    proxy = await start('think = "tool"\n')
    named = {"x-think-conversation": "a thread"}
    first = await post(proxy.url, request("Hi", thread={"type": "create"}), named)
    edit(tmp_path, 'think = "tool"\n' + ALL_OFF)
    thread = {"type": "continue", "previous_message_id": first.message()["id"]}
    second = await post(proxy.url, request("And?", thread=thread), named)
    assert [block["type"] for block in second.message()["content"]] == ["text"]
    assert "x-think-arm" not in second.headers and proxy.notes() == ["no_arm"]

    picked = [
        chat(proxy, "a", **{"x-think": "tool"}),
        chat(proxy, "b", **{"x-think-policy": "none"}),
    ]
    for talk in (Chat(proxy.url), *picked):
        assert await arm_of(talk) is None
        assert talk.answer.headers["x-think-mode"] == "tool" and proxy.notes() == ["no_arm"]
    found = await command("report", "--json")
    assert found["arms"] == [] and "stayed out of the split: 4" in found["warnings"][0]


async def test_examples_a_greeting_or_a_prefill_take_part_and_a_count_starts_nothing(
    start, upstream, tmp_path, command
):
    upstream.strict = False
    proxy, said = await start(ALL_OFF), {"role": "assistant", "content": "Hello"}
    named = {"x-think-conversation": "counted"}
    counted = await post(proxy.url, request("Hi"), named, "/v1/messages/count_tokens")
    assert counted.headers["x-think-arm"] == "off" and not stored(tmp_path)
    openings = [(said, "Hi"), ("Hi", said), ("An example", said, "Hi")]
    for n, messages in enumerate(openings):
        await post(proxy.url, request(*messages), {"x-think-conversation": f"c{n}"})
    assert counts(await command("report", "--json")) == {"off": (3, 0, 0)}


async def test_a_split_of_one_arm_holds_the_conversations_that_came_before_it(start, tmp_path):
    talk = chat(await start('think = "tool"\npolicy = "retail"\n'), "c")
    await talk.say("Hello.")
    for split in (ALL_TOOL, ALL_OFF):
        edit(tmp_path, split)
        assert await arm_of(talk) == "tool:retail"
        assert "rounds_lost" not in talk.answer.headers.get("x-think-note", "")


async def test_a_replica_whose_store_lacks_the_arm_comes_to_the_same_one(start, tmp_path, command):
    one, other = [await start(EVEN, state_dir=tmp_path / name) for name in "ab"]
    talks = [chat(one, f"c{n}") for n in range(8)]
    arms = [await arm_of(talk) for talk in talks]
    for talk in talks:
        talk.url = other.url
    assert [await arm_of(talk) for talk in talks] == arms
    found = await command("report", "--json", dirs="ab")
    assert {arm["name"]: arm["conversations"] for arm in found["arms"]} == Counter(arms)


async def test_a_thread_whose_arm_was_lost_shows_no_think_call(start, tmp_path):
    one, other = [await start('think = "off"\n' + ALL_TOOL, state_dir=tmp_path / n) for n in "ab"]
    named = {"x-think-conversation": "c"}
    first = await post(one.url, request("Hi", thread={"type": "create"}), named)
    thread = {"type": "continue", "previous_message_id": first.message()["id"]}
    second = await post(other.url, request("And?", thread=thread), named)
    assert second.status == 404 and "x-think-arm" not in second.headers


async def test_a_failed_first_request_settles_the_arm(start, upstream, tmp_path, command):
    talk = chat(proxy := await start(ALL_TOOL), "c")
    upstream.will(error(400, "invalid_request_error"))
    assert (await post(proxy.url, request("Hi"), talk.headers)).status == 400
    edit(tmp_path, ALL_OFF)
    assert await arm_of(talk) == "tool:retail"
    assert counts(await command("report", "--json")) == {"tool:retail": (1, 0, 0)}


async def test_with_the_store_down_the_hash_decides_and_holds_afterwards(
    start, monkeypatch, command
):
    async def down(_):
        raise StoreError("down")

    proxy = await start(EVEN)
    talks = [chat(proxy, f"c{n}") for n in range(8)]
    with monkeypatch.context() as patch:
        patch.setattr(proxy.inside.services.store.backend, "get", down)
        arms = [await arm_of(talk) for talk in talks]
        assert set(arms) == {"off", "tool:retail"} and "arm_not_kept" in proxy.notes()
        assert [await arm_of(talk) for talk in talks] == arms
    restarted = await start(EVEN)  # or another worker, which did not see the failure
    for talk in talks:
        talk.url = restarted.url
    assert [await arm_of(talk) for talk in talks] == arms
    found = await command("report", "--json")
    assert {arm["name"]: arm["conversations"] for arm in found["arms"]} == Counter(arms)


async def test_an_arm_whose_policy_is_gone_fails_no_request(start, tmp_path):
    (folder := tmp_path / "policies").mkdir()
    (folder / "shop.md").write_bytes((ROOT / "policies/retail.md").read_bytes())
    talk = chat(await start(split="tool:shop=1", policies=folder), "c")
    await talk.say("Hello.")
    later = await start(ALL_OFF)
    talk.url = later.url
    assert (
        await arm_of(talk) is None and "tool:shop, is gone" in talk.answer.headers["x-think-note"]
    )


async def test_a_user_is_one_conversation(start, tmp_path, command):
    proxy = await start(EMAIL + EVEN)
    users = [f"{name}@example.com" for name in ("ann", "bob", "cy", "di")]
    for user in users:
        talks = [Chat(proxy.url, metadata={"user_id": user}, system=f"Shop {n}") for n in range(3)]
        assert len({await arm_of(talk) for talk in talks}) == 1
    await until(lambda: len(proxy.log("turn")) == 12)
    await tell(proxy, None, user_id=users[0])
    await tell(proxy, None, user_id=users[1])
    await tell(proxy, proxy.log("turn")[6]["conversation"], False)
    (rows := tmp_path / "desk.csv").write_text(f"user_id,success\n{users[3]},yes\n")
    await command("outcomes", rows)
    found = await command("report", "--json")
    assert [*map(sum, zip(*counts(found).values(), strict=True))] == [4, 4, 3]
    kept = (tmp_path / "state/thoughts.jsonl").read_bytes() + b"".join(stored(tmp_path))
    assert b"example.com" not in kept

    await command("purge", *[word for user in users for word in ("--user", user)])
    assert not stored(tmp_path) and not proxy.log("outcome")


async def test_redaction_and_purge_cover_outcomes_and_arms(start, tmp_path, command):
    proxy = await start(EMAIL + ALL_TOOL)
    for name in ("ann@example.com", "bob@example.com"):
        await arm_of(chat(proxy, name))
    await until(lambda: len(proxy.log("turn")) == 2)  # the process that redacts may be slow
    ann, bob = (turn["conversation"] for turn in proxy.log("turn"))
    await tell(proxy, "ann@example.com", reason="wrote to ann@example.com")
    await tell(proxy, bob, False)
    logged = [(line["conversation"], line["reason"]) for line in proxy.log("outcome")]
    assert logged == [(ann, "wrote to [redacted]"), (bob, None)]
    assert counts(await command("report", "--json")) == {"tool:retail": (2, 2, 1)}

    await command("purge", "--conversation", ann)
    assert counts(await command("report", "--json")) == {"tool:retail": (1, 1, 0)}
    assert len(stored(tmp_path)) == len(proxy.log("outcome")) == 1


async def test_two_owners_conversations_of_one_name_stay_apart(start, tmp_path, command):
    proxy = await start('owner = "header:x-team"\n' + ALL_TOOL)
    assert await arm_of(chat(proxy, "1", **{"x-team": "red"})) == "tool:retail"
    edit(tmp_path, 'owner = "header:x-team"\n' + ALL_OFF)
    assert await arm_of(chat(proxy, "1", **{"x-team": "blue"})) == "off"
    assert (await tell(proxy, "1")).status == 400
    await tell(proxy, "1", headers={"x-team": "red"})
    (rows := tmp_path / "desk.csv").write_text("conversation,success,owner\n1,no,blue\n1,yes,\n")
    assert "line 3: '1' is a name that 2 owners use" in await command("outcomes", rows)
    assert counts(await command("report", "--json")) == {"off": (1, 1, 0), "tool:retail": (1, 1, 1)}


async def test_only_a_routes_keys_label_its_conversations(start, monkeypatch, upstream, command):
    monkeypatch.setenv("UP", "the-upstreams-key")
    monkeypatch.setenv("KEYS", "the-apps-key,the-desks-key")
    proxy = await start(f'[routes.shop]\napi_key_env = "UP"\nproxy_key_env = "KEYS"\n{ALL_OFF}')
    for name in "abc":
        await arm_of(chat(proxy, name, **{"x-think-route": "shop", "x-api-key": "the-apps-key"}))
    desk, nobody = {"x-api-key": "the-desks-key"}, {"x-api-key": None}
    for stranger in (None, nobody):
        assert (await tell(proxy, "a", headers=stranger, prefix="/r/shop")).status == 401
    assert not proxy.log("outcome")
    assert json.loads((await tell(proxy, "a", headers=nobody)).data)["route"] == "default"
    assert counts(await command("report", "--json")) == {"off": (3, 0, 0)}

    await tell(proxy, "a", headers=desk, prefix="/r/shop", reason="by the-desks-key")
    await tell(proxy, "b", headers=desk)
    await tell(proxy, "c", headers=nobody, prefix="/r/shop/proxy-key/the-desks-key")
    assert counts(await command("report", "--json")) == {"off": (3, 3, 3)}
    assert proxy.log("outcome")[1]["reason"] == "by [credential]" and len(upstream.received) == 3


async def test_a_bad_outcome_is_refused_with_its_cause(proxy):
    good = {"conversation": "c", "success": True}
    for body, headers, status, cause in [
        (b"{", None, 400, "not a JSON object"),
        ([good], None, 400, "not a JSON object"),
        (good | {"conversation": " "}, None, 400, "give conversation"),
        (good | {"conversation": True}, None, 400, "give conversation"),
        (good | {"success": "false"}, None, 400, "true or false"),
        (good | {"reason": {}}, None, 400, "reason must be text"),
        (good | {"reason": "x" * 70_000}, None, 413, "larger than"),
        (good, {"Origin": "https://other.example"}, 403, "web page"),
    ]:
        answer = await post(proxy.url, body, headers, path="/think/outcomes")
        assert answer.status == status and cause in answer.error()["message"]
    assert (await post(proxy.url, None, path="/think/outcomes", method="GET")).status == 405
    assert not proxy.log("outcome")
    await tell(proxy, 1042)
    await tell(proxy, "cut in an emoji \ud83d")
    names = [line["conversation"] for line in proxy.log("outcome")]
    assert names == ["1042", "cut in an emoji \ufffd"]


async def test_an_outcome_that_the_log_lost_is_not_called_recorded(proxy):
    (proxy.state_dir / "thoughts.jsonl").mkdir(parents=True)
    assert (await tell(proxy, "c")).status == 503


def test_the_hash_follows_the_weights_and_moves_conversations_only_to_a_growing_arm():
    names = [[None, f"c{n}"] for n in range(4000)]
    before = [draw((("a", 10), ("b", 30), ("c", 60), ("d", 0)), name) for name in names]
    after = [draw((("c", 60), ("b", 30), ("a", 90)), name) for name in names]
    assert Counter(before) == pytest.approx({"a": 400, "b": 1200, "c": 2400}, abs=80)
    assert all(new in (old, "a") for old, new in zip(before, after, strict=True))


def load(tmp_path, toml):
    edit(tmp_path, toml)
    loaded = config.load({"config": tmp_path / "config.toml"}, {})
    Settings(loaded, print)
    return loaded.routes


def test_a_route_with_its_own_mode_inherits_no_split(tmp_path):
    toml = 'split = { "Tool:None" = 0.5, off = 2 }\n[routes.a]\n[routes.b]\nthink = "off"\n'
    routes = load(tmp_path, toml)
    assert routes["a"].split == (("off", 2), ("tool", 0.5)) and routes["b"].split == ()


def test_the_banner_shows_the_split(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as bound:
        banner = _banner(config.Config(routes=load(tmp_path, EVEN)), bound, None)
    assert "split     off 50%, tool:retail 50%" in banner


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("10", "Give each arm a weight"),
        ("{ off = -1 }", "A weight is a number"),
        ("{ off = true }", "A weight is a number"),
        ("{ off = nan }", "A weight is a number"),
        ("{ off = 0 }", "at least one arm"),
        ('{ tool = 1, "tool:none" = 1 }', "there twice"),
        ("{ tol = 1 }", "write MODE or MODE:POLICY"),
        ('{ "tool:shop" = 1 }', "there is no policy 'shop'"),
        ('{ "off:retail" = 1 }', "takes no policy"),
    ],
)
def test_a_bad_split_names_its_fault(tmp_path, split, cause):
    with pytest.raises(UserError, match=f"split.*{cause}"):
        load(tmp_path, f"split = {split}\n")
