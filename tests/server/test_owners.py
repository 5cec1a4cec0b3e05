"""Who owns a record, what a shared record may hold, and which tokens share an owner."""

import json
import sqlite3
from contextlib import closing

import aiohttp
import pytest

from proxy.core.history import records
from proxy.core.history.keys import policy_keys
from tests.support.chat import Chat, post, request, results_for, thoughts_in
from tests.support.replies import Raw, call, encode, reply, text, think, thinking
from tests.support.upstream import Upstream

OLD, NEW = "key-before-the-change", "key-after-the-change"
BY_HEADER = '[routes.a]\nowner = "header:X-User"\n[routes.b]\nowner = "header:x-user"'


@pytest.fixture(autouse=True)
def _says_bye(upstream):
    upstream.model = lambda _: reply("Bye.")


def bearer(token, **more):
    return {"x-api-key": None, "Authorization": f"Bearer {token}", **more}


def rows(proxy):
    with closing(sqlite3.connect(proxy.state_dir / "turns.db")) as db:
        return dict(db.execute("SELECT key, CAST(value AS BLOB) FROM records"))


@pytest.mark.parametrize(
    ("owner", "restored"),
    [("credential", []), ("route", ["a", "b"]), ("header:x-user", ["a", "b"])],
)
async def test_a_changed_key(start, upstream, owner, restored):
    proxy = await start(owner=owner)
    upstream.will(reply(think("a")), reply("Hello."), reply(think("b")), reply(call()))
    chat = Chat(proxy.url, bearer(OLD, **{"x-user": "ann"}))
    await chat.say("Hi")
    await chat.say("Look it up")
    chat.headers |= bearer(NEW)
    await chat.answer_calls()
    assert thoughts_in(upstream.seen[-1]) == restored


VERTEX = "/v1/projects/{}/locations/global/publishers/anthropic/models/claude-sonnet-4-6:rawPredict"
TOKENS = ["ya29.a0-{}", "eyJhbGci.eyJpc3Mi.{}", "sk-ant-oat01-{}", "bedrock-api-key-{}"]


@pytest.mark.parametrize("token", TOKENS)
async def test_a_refreshed_token_keeps_its_rounds_and_its_chat(proxy, upstream, token):
    upstream.will(reply(think("a")), reply("Hello."), reply(think("b")), reply(call()))
    chat = Chat(proxy.url, bearer(token.format("one")))
    await chat.say("Hi")
    await chat.say("Look it up")
    chat.headers = bearer(token.format("two"))
    await chat.answer_calls()
    assert thoughts_in(upstream.seen[-1]) == ["a", "b"]
    assert len({turn["conversation"] for turn in proxy.log("turn")}) == 1


@pytest.mark.parametrize(("token", "thoughts"), [("ya29.one", ["mine"]), ("ya29.two", [])])
async def test_a_name_and_a_users_id_do_not_cross_tokens(proxy, upstream, token, thoughts):
    named, user = {"x-think-conversation": "1"}, {"metadata": {"user_id": "ann"}}
    upstream.will(reply(think("mine")), reply("Hello."))
    await post(proxy.url, request("I am Ann", **user), bearer("ya29.one", **named))
    guess = request("Hi", {"role": "assistant", "content": "Hello."}, "More", **user)
    await post(proxy.url, guess, bearer(token, **named))
    assert thoughts_in(upstream.seen[-1]) == thoughts


@pytest.mark.parametrize(
    ("token", "project", "returns"),
    [("two", "shop", True), ("two", "bank", False), ("sk-a-gateways-key", "shop", False)],
)
async def test_on_vertex_tokens_share_an_owner_for_each_project(
    proxy, upstream, token, project, returns
):
    rounds = [
        Upstream.message(request("Hi"), each) for each in (reply(think("mine")), reply(call()))
    ]
    upstream.will(*[Raw(encode(each)) for each in (*rounds, rounds[1])])
    first = await post(proxy.url, request("Hi"), bearer("one"), VERTEX.format("shop"))
    content = first.message()["content"]
    said = [
        {"role": "assistant", "content": content},
        {"role": "user", "content": results_for(content)},
    ]
    await post(proxy.url, request("Hi", *said), bearer(token), VERTEX.format(project))
    assert (b"mine" in upstream.received[-1].data) == returns


@pytest.mark.parametrize(
    ("toml", "path", "user"),
    [
        (BY_HEADER, "/r/a", "bob"),
        (BY_HEADER, "/r/b", "ann"),
        ('[routes.a]\nowner = "route"\n[routes.b]\nowner = "route"', "/r/b", "ann"),
    ],
)
async def test_another_user_or_route_is_another_owner(start, upstream, toml, path, user):
    proxy = await start(toml)
    upstream.will(reply(think("mine")), reply(call()))
    chat = Chat(proxy.url + "/r/a", {"x-user": "ann"})
    await chat.say("Hi")
    chat.url, chat.headers = proxy.url + path, {"x-user": user}
    await chat.answer_calls()
    assert thoughts_in(upstream.seen[-1]) == []


@pytest.mark.parametrize("values", [[], [" "], ["ann", "bob"]])
async def test_the_owner_header_must_come_once(start, upstream, values):
    proxy = await start(owner="header:x-user")
    headers = [("x-user", value) for value in values]
    async with (
        aiohttp.ClientSession() as http,
        http.post(proxy.url + "/v1/messages", json=request("Hi"), headers=headers) as answer,
    ):
        assert answer.status == 400 and "x-user" in await answer.text()
    assert not upstream.received


@pytest.mark.parametrize(("header", "passes"), [("x-user", True), ("x-think-owner", False)])
async def test_the_owner_header_goes_upstream_like_any_other(start, upstream, header, passes):
    proxy = await start(owner=f"header:{header}")
    assert (await post(proxy.url, request("Hi"), {header: "ann"})).status == 200
    assert (header in upstream.received[0].headers) == passes


@pytest.mark.parametrize("secret", [OLD, 'to"ken\\with-escapes', "conversation"])
async def test_a_repeated_credential_returns_only_to_its_holder(start, upstream, secret):
    proxy = await start(owner="route")
    upstream.will(reply(think(f"it is {secret}!")), reply("Hello."))
    chat = Chat(proxy.url, bearer(secret))
    await chat.say("Hi")
    stored = [value.removeprefix(b'{"conversation":') for value in rows(proxy).values()]
    assert not [value for value in stored if json.dumps(secret)[1:-1].encode() in value]
    name = proxy.log("turn")[0]["conversation"]
    assert all(records.tag_of(value) == records.tag(name) for value in rows(proxy).values())
    for token, thought in ((NEW, "it is [credential]!"), (secret, f"it is {secret}!")):
        chat.headers = bearer(token)
        await chat.say("More")
        assert thoughts_in(upstream.seen[-1]) == [thought]


async def test_a_routes_own_key_is_not_stored(start, upstream, monkeypatch):
    monkeypatch.setenv("HELD", "sk-test-held-by-the-route")
    monkeypatch.setenv("TICKETS", OLD)
    proxy = await start('[routes.held]\napi_key_env = "HELD"\nproxy_key_env = "TICKETS"')
    upstream.will(reply(think("sk-test-held-by-the-route")), reply("Hello."))
    chat = Chat(proxy.url + "/r/held", bearer(OLD))
    await chat.say("Hi")
    await chat.say("More")
    assert thoughts_in(upstream.seen[-1]) == ["sk-test-held-by-the-route"]
    assert not [value for value in rows(proxy).values() if b"held-by" in value]


@pytest.mark.parametrize("by_first_release", [False, True])
async def test_a_policy_takes_on_nobodys_key(start, upstream, tmp_path, by_first_release):
    (file := tmp_path / "mine.md").write_text("Check anything twice.")
    proxy = await start(policies=tmp_path, policy="mine", cache=False)
    first, second = Chat(proxy.url, bearer("anything")), Chat(proxy.url, bearer(NEW))
    for chat in (first, second):
        upstream.will(reply(thinking("hm"), "Hello."))
        await chat.say("Hi")
    if by_first_release:
        key, old_key = policy_keys("mine", proxy.log("turn")[0]["policy_version"])
        sealed = rows(proxy)[key].replace(b"anything", b"\0")
        with closing(sqlite3.connect(proxy.state_dir / "turns.db")) as db, db:
            db.execute(
                "UPDATE records SET key = ?, value = ? WHERE key = ?", (old_key, sealed, key)
            )
    file.write_text("Check all things twice.")
    await second.say("More")
    kept = "Check all things twice." if by_first_release else "Check anything twice."
    assert upstream.seen[-1]["system"] == [text(kept)]
    assert proxy.notes()[0] == ("policy_lost" if by_first_release else "policy_pinned")
    assert not [sent for sent in upstream.received if NEW.encode() in sent.data]


async def test_two_owners_who_use_one_name_lose_nothing(proxy, upstream):
    for token in (OLD, NEW):
        chat = Chat(proxy.url, bearer(token, **{"x-think-conversation": "1"}))
        upstream.will(reply("Hello."), reply(think(token[:11])), reply("Yes."))
        for words in ("Hi", "More", "Thanks"):
            await chat.say(words)
        assert thoughts_in(upstream.seen[-1]) == [token[:11]]
    assert not [turn for turn in proxy.log("turn") if turn["notes"]]
