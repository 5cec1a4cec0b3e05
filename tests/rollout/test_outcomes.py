"""Whom an outcome counts for, in the report, the viewer and `backtest` alike."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace

import pytest
import regex
from aiohttp import ClientError

from proxy.cli import main
from proxy.config import Config
from proxy.engine import aliases
from proxy.engine.outcomes import new_outcome
from proxy.log.files import log_files
from proxy.log.index import Index
from proxy.log.replay import Replay
from proxy.log.rollout.outcomes import record, standing, successes
from proxy.log.tables import conversation_key, microseconds
from tests.log.sample import append, turn
from tests.support.chat import Chat, post
from tests.support.proxies import embedded, served
from tests.support.replies import new_id, reply
from tests.viewer.lines import outcome

SPLIT = {"arm": "off", "weights": {"off": 1, "tool": 1}}


class Log:
    def __init__(self, folder, command):
        self.config = Config(state_dir=folder)
        self.command = command

    def ticket(self, name, **fields):
        append(self.config.state_dir, turn(new_id("turn"), conversation=name, named=True, **fields))

    def chat(self, name, user, **fields):
        """An unnamed one, which the split assigns by its user."""
        fields = SPLIT | {"user": aliases.of_user(user)} | fields
        said = turn(new_id("turn"), conversation=name, named=False, **fields)
        append(self.config.state_dir, said)

    def give(self, name, success, reason=None, source="api", **fields):
        outcome = new_outcome(name, success, reason, source=source, **fields)
        record(self.config, [outcome])
        return microseconds(outcome.ts)

    def load(self, text, *flags, status=0):
        (file := self.config.state_dir / "desk.csv").write_text(text)
        return self.command("outcomes", file, *flags, status=status)

    def ask(self, question, *arguments):
        with closing(Index(self.config.state_dir)) as index:
            return index.ask_when_complete(lambda indexed: question(indexed, *arguments))

    def shown(self, *names):
        """How each went, by the list, by its own page and by `backtest`, which must agree."""
        keys = [conversation_key(name) for name in names]
        listed = [self.ask(successes).get(key) for key in keys]
        opened = [self.ask(standing, key).outcome for key in keys]
        assert listed == [outcome and outcome.success for outcome in opened]
        replayed = Replay(log_files(self.config.state_dir)).conversations()
        by_name = {each.steps[0].turn.conversation: each.outcome for each in replayed}
        assert [by_name[name] for name in names] == opened
        return listed

    def counted(self, route="default"):
        arm = self.command("report", "--json", "--route", route)["arms"][0]
        return arm["labelled"], arm["successes"]


@pytest.fixture
def log(tmp_path, command):
    return Log(tmp_path, command)


@pytest.mark.parametrize("ticket", [{}, SPLIT], ids=["no split", "a split"])
@pytest.mark.parametrize("source", ["import", "api", "viewer"])
def test_a_tickets_outcome_leaves_the_user_of_that_number_alone(log, source, ticket):
    log.ticket("42", route="desk", **ticket)
    log.chat("abc", "42")
    log.give(None, True, user=aliases.of_user("42"))
    if source == "import":
        log.load("ticket,success\n42,bad\n")
    else:
        log.give("42", False, source=source)
    assert log.shown("42", "abc") == [False, True]
    assert log.counted() == (1, 1)


@pytest.mark.parametrize("route", [None, "default"])
def test_a_ticket_that_had_no_chat_leaves_the_user_of_that_number_alone(log, route):
    log.chat("abc", "42")
    log.give("42", False, route=route)
    assert "add --users" in log.load("ticket,success\n42,bad\n", status=1)
    assert (log.shown("abc"), log.counted()) == ([None], (0, 0))
    assert "posted as user_id" in log.command("report")


def test_a_name_that_version_0_1_took_for_a_users_id_still_counts(log):
    log.ticket("42", route="desk")
    log.chat("abc", "42")
    posted = outcome("42", False, route="default", name_as_user=aliases.of_user("42"))
    append(log.config.state_dir, posted)
    assert (log.shown("42", "abc"), log.counted()) == ([None, False], (1, 0))


def test_a_file_names_users_only_by_its_column_or_a_flag(log):
    log.ticket("42")
    for name, user in [("abc", "42"), ("def", "43"), ("ghi", "44")]:
        log.chat(name, user)
    assert "'43' matches no conversation" in log.load("ticket,success\n42,no\n43,no\n44,no\n")
    assert log.shown("42", "abc", "def", "ghi") == [False, None, None, None]
    assert "'41' matches no user" in log.load("user_id,success\n41,yes\n42,yes\n")
    log.load("ticket,success\n43,yes\n", "--users")
    log.load("ticket,user_id,success\n43,44,no\n", "--users")
    assert log.shown("42", "abc", "def", "ghi") == [False, True, True, False]


def test_an_imported_reason_says_whose_words_it_is(log):
    log.ticket("41", user=aliases.of_user("ann"))
    log.chat("abc", "ann")
    log.load("ticket,success,reason\n41,no,rude\n")
    assert log.ask(standing, conversation_key("41")).outcome.user == aliases.of_user("ann")
    assert log.shown("abc") == [None]


def test_a_press_counts_whatever_route_the_last_request_took(log):
    log.ticket("c", **SPLIT)
    log.ticket("c", route="titles")
    log.give("c", False, source="viewer")
    assert (log.shown("c"), log.counted()) == ([False], (1, 0))


def test_a_press_lies_over_the_help_desks_outcome_until_it_is_taken_back(log):
    log.ticket("c", **SPLIT)
    key = conversation_key("c")
    log.give("c", True, source="viewer")
    taken_back = log.give("c", None, source="viewer")
    assert (log.shown("c"), log.counted()) == ([None], (0, 0))
    assert log.ask(successes, taken_back) == {key: None}

    log.give("c", False, "wrong order", source="import")
    for success in (False, True):
        log.give("c", success, source="viewer")
    assert (log.shown("c"), log.counted()) == ([True], (1, 1))
    assert log.ask(standing, key).reported.reason == "wrong order"

    taken_back = log.give("c", None, source="viewer")
    found = log.ask(standing, key)
    assert (found.outcome.reason, found.reported, log.counted()) == ("wrong order", None, (1, 0))
    assert log.ask(successes, taken_back) == {key: False}
    assert log.ask(successes, taken_back + 1) == {}


def test_one_chats_outcome_holds_for_all_of_its_users_chats(log):
    for name, user in [("abc", "ann"), ("def", "ann"), ("ghi", "bob")]:
        log.chat(name, user)
    log.give("abc", False, source="viewer")
    assert (log.shown("abc", "def", "ghi"), log.counted()) == ([False, False, None], (1, 0))
    assert log.ask(standing, conversation_key("def")).by_user
    log.give("def", None, source="viewer")
    assert (log.shown("abc", "def"), log.counted()) == ([None, None], (0, 0))


def test_a_name_that_two_users_share_in_an_older_log_counts_for_neither(log):
    log.chat("abc", "ann")
    log.chat("abc", "bob")
    log.give("abc", False)
    assert log.counted() == (0, 0)


def test_an_outcome_is_redacted_and_found_by_the_real_name(log):
    log.config = replace(log.config, redact=(regex.compile(r"\d+"),))
    log.ticket(aliases.alias("ticket 7", "ticket [redacted]"))
    log.give("ticket 7", False, "order 12")
    assert log.ask(standing, conversation_key("ticket 7")).outcome.reason == "order [redacted]"


async def tell(proxy, key=None, prefix="", **more):
    body = {"conversation": "c", "success": True, **more}
    return await post(proxy.url + prefix, body, {"x-api-key": key}, path="/think/outcomes")


async def test_a_posted_user_is_kept_beside_the_conversation(proxy):
    await tell(proxy, user_id="ann")
    [line] = proxy.log("outcome")
    assert (line["conversation"], line["user"]) == ("c", aliases.of_user("ann"))


async def test_beyond_loopback_an_outcome_needs_a_proxy_key_or_the_admin_token(start, monkeypatch):
    monkeypatch.setenv("UP", "the-upstreams-key")
    monkeypatch.setenv("KEYS", "the-desks-key")
    proxy = await start(
        'host = "0.0.0.0"\nadmin_token = "the-admins-token"\n'
        '[routes.shop]\napi_key_env = "UP"\nproxy_key_env = "KEYS"\n'
    )
    for key in (None, "any-api-key"):
        refused = await tell(proxy, key)
        assert refused.status == 401 and "admin token" in refused.error()["message"]
    assert not proxy.log("outcome")
    await tell(proxy, "the-admins-token", reason="by the-admins-token")
    await tell(proxy, "the-admins-token", "/r/shop")
    await tell(proxy, "the-desks-key", "/r/shop")
    assert [line["route"] for line in proxy.log("outcome")] == [None, "shop", "shop"]
    assert proxy.log("outcome")[0]["reason"] == "by [credential]"


@pytest.mark.parametrize("unanswered", [[], [{"role": "user", "content": "Hello."}]])
async def test_a_first_turn_that_is_retried_after_a_crash_counts_once(
    upstream, tmp_path, capsys, unanswered
):
    (config := tmp_path / "config.toml").write_text("split = { off = 1, tool = 1 }")
    state, named = tmp_path / "state", {"x-think-conversation": "c"}
    async with served(upstream.url, state, "--config", config) as proxy:
        upstream.model = lambda _: proxy.process.kill() or reply("Never read.")
        with pytest.raises(ClientError):
            await Chat(proxy.url, named).say("Hello.")
    upstream.model = lambda _: reply("Hello.")
    async with embedded(upstream.url, state, config=config) as proxy:
        for _ in range(2):  # The app may not have got the second try's reply either.
            chat = Chat(proxy.url, named)
            chat.messages += unanswered
            await chat.say("Hello.")
        await tell(proxy)
        assert len(proxy.log("turn")) == 2

    await asyncio.to_thread(main, ["report", "--json", "--state-dir", str(state)])
    found = json.loads(capsys.readouterr().out)
    counts = sorted((arm["conversations"], arm["successes"]) for arm in found["arms"])
    assert (counts, found["warnings"]) == ([(0, 0), (1, 1)], [])
