"""No text reaches a listener with a credential in it, or with anything that `redact` matches."""

import asyncio
import itertools
import json
import random
import re
from base64 import urlsafe_b64encode

import pytest
import regex

from proxy.engine import aliases, patterns
from proxy.engine.outbox import Listener
from proxy.engine.redact import WITHHELD
from proxy.log.purge import Selection
from tests.support.chat import Chat, post, request
from tests.support.proxies import KEY, cli, embedded, served, until
from tests.support.replies import Raw, call, error, reply, think

EMAIL = r"[\w.+-]+@[\w-]+\.[\w.-]+"
ENDLESS = r"(a|aa)+b"


def redacting(*found):
    return f"log_content = true\nredact = {json.dumps(found)}"


def log_text(proxy):
    return (proxy.state_dir / "thoughts.jsonl").read_text()


@pytest.mark.parametrize(
    ("config", "secret", "mark"),
    [
        ("log_content = true", KEY, "[credential]"),
        ("", KEY, "[credential]"),
        (redacting(EMAIL), "ann@example.com", "[redacted]"),
    ],
)
async def test_every_text_from_the_caller_or_the_upstream_is_cleaned(
    start, upstream, config, secret, mark
):
    proxy = await start(config)
    upstream.strict = False
    plain = {"content": [], "stop_reason": "end_turn", "usage": {"output_tokens": 1}}
    details = {"stop_details": {"category": secret, "explanation": f"about {secret}"}}
    answers = [
        reply(think(secret), secret, call(secret, secret, **{secret: [secret]})),
        reply("No.", stop="refusal", extra=details),
        reply("Hi.", usage={secret: {"tier": [secret]}}),
        reply("Hi.", stop=secret),
        reply({"type": secret}),
        Raw(json.dumps(plain).encode(), headers={"request-id": secret}),
        error(400, secret, secret),
    ]
    upstream.will(*answers)
    for _ in answers:
        await post(proxy.url, request("Hi"))
    upstream.model = lambda _: reply("Hi.")
    failed = {"type": "tool_result", "tool_use_id": secret, "content": secret, "is_error": True}
    called = {"role": "assistant", "content": [call(secret, secret)]}
    document = {"type": "document", "title": secret}
    await post(proxy.url, request("Hi", called, {"role": "user", "content": [failed, document]}))
    await post(proxy.url, request(secret, model=secret, metadata={"user_id": secret}))
    await post(proxy.url, request("Hi"), {"x-think-conversation": secret})
    await post(proxy.url, request("Hi"), {"x-think-policy": secret})
    await until(lambda: len(proxy.log("turn")) == len(answers) + 4)
    assert secret not in log_text(proxy)
    # On a busy machine, a line that waits for the patterns can be overtaken.
    refusals = [line["refusal"] for line in proxy.log("turn") if line["refusal"]]
    assert refusals == [{"category": mark, "explanation": f"about {mark}"}]


async def test_a_broad_pattern_leaves_the_log_readable(start, upstream):
    proxy = await start(redacting(r"\w+"))
    upstream.will(reply(think("Hm.")), reply("Hi.", usage={"input_tokens": 5}))
    answer = await post(proxy.url, request("Hi"))
    [turn] = await until(lambda: proxy.log("turn"))
    assert (turn["id"], turn["stop_reason"]) == (answer.headers["x-think-id"], "end_turn")
    assert turn["round_details"][1]["usage"]["input_tokens"] == 5


async def test_redacted_names_keep_conversations_apart_and_can_be_used(start, upstream):
    proxy = await start(redacting(EMAIL))
    names = ["ann@example.com", "bob@example.com"]
    for name in names:
        upstream.will(reply(think(f"{name[:3]} thinks")), reply("Hello."), reply("Bye."))
        chat = Chat(proxy.url, {"x-think-conversation": name})
        await chat.say("Hi")
        await chat.say("More")
    await until(lambda: len(proxy.log("turn")) == 4)
    ann, again, bob, _ = (line["conversation"] for line in proxy.log("turn"))
    assert ann == again != bob and re.fullmatch(r"\[redacted\]~[0-9a-f]{16}", ann)
    assert proxy.log("turn")[1]["restored"] == 1
    for name in (names[0], ann):
        shown = cli("tail", "--conversation", name, "--state-dir", proxy.state_dir).stdout
        assert "ann thinks" in shown and "bob thinks" not in shown


def test_a_stored_record_is_known_by_its_real_name_or_its_alias():
    record = b'{"conversation":"ann@example.com","v":1}'
    ann, bob = (aliases.alias(f"{name}@example.com", "[redacted]") for name in ("ann", "bob"))
    names = "ann@example.com", ann, "bob@example.com", bob
    taken = [Selection([name], [], set(), None).takes_record(record, 0) for name in names]
    assert taken == [True, True, False, False]


async def test_a_name_that_was_cut_as_it_came_in_shows_no_half_secret(start, upstream):
    proxy = await start(redacting(EMAIL))
    upstream.will(reply("Hi."))
    await post(proxy.url, request("Hi"), {"x-think-conversation": "/" * 190 + "annabelle@x.com"})
    await until(lambda: proxy.log("turn"))
    assert "annabelle" not in log_text(proxy)


async def test_an_email_pattern_gets_through_a_long_run_of_hex(start, upstream):
    proxy = await start(redacting(EMAIL))
    digits = random.Random(1).randbytes(100_000).hex()
    upstream.will(reply(think(f"{digits} ann@example.com")), reply("Hi."))
    await post(proxy.url, request("Hi"))
    await until(lambda: proxy.log("turn"))
    assert proxy.thoughts() == [f"{digits} [redacted]"]


@pytest.mark.parametrize(
    "pattern",
    [EMAIL, r"\b[A-Za-z0-9._%+-]+@[A-Za-z0-9.-]+\.[A-Za-z]{2,}\b", r"(?i)(\S+)@(\S+)"],
)
def test_a_long_run_is_kept_whether_or_not_it_passes_the_cut(pattern):
    run = urlsafe_b64encode(random.Random(1).randbytes(120_000)).decode()
    found, text = [regex.compile(pattern)], f"{run} ann@example.com"
    assert patterns.redact(found, text) == f"{run} [redacted]"
    assert patterns.redact(found, text, True, 100_000) == run[:100_000]
    assert patterns.redact(found, f"a{run}@example.com", True, 100_000) == "[redacted]"


def test_a_pattern_that_opens_with_a_run_matches_as_it_is_written():
    chance = random.Random(0)
    pieces = [
        ["", r"\b", "(?i)"],
        [
            r"\w+",
            "[a.]*",
            "[^@]{2,}",
            "[a-]+?",
            r"(\S+)",
            "([a.]+)?",
            "(a+|b)",
            "([a.]+b)+",
            "[]a]+",
        ],
        ["@", "@a", "b", r"@\w+", r"@|\.", r"\b-", r"(?=@)", r"(.)@\1"],
    ]
    for source in map("".join, itertools.product(*pieces)):
        pattern = regex.compile(source)
        for _ in range(25):
            text = "".join(chance.choices("aaAb.-@@ ", k=14))
            expected = pattern.sub(lambda found: found[0] and "[redacted]", text)
            assert patterns.redact([pattern], text) == expected, (source, text)


@pytest.fixture
async def endless(upstream, tmp_path):
    (config := tmp_path / "config.toml").write_text(redacting(ENDLESS))
    async with served(upstream.url, tmp_path / "state", "--config", config) as proxy:
        yield proxy


async def test_an_endless_pattern_loses_its_text_and_holds_up_nobody(endless, upstream):
    proxy = endless
    upstream.will(reply(think("a" * 60)), reply("Hi."))
    upstream.model = lambda _: reply("Hello.")
    slow = asyncio.create_task(post(proxy.url, request("Hi"), {"x-think-conversation": "slow"}))
    await until(lambda: len(upstream.seen) == 2)
    await post(proxy.url, request("Hi"), {"x-think-conversation": "quick"})
    assert (await slow).status == 200
    await until(lambda: len(proxy.log("turn")) == 2)
    assert [line["conversation"] for line in proxy.log("turn")] == ["quick", "slow"]
    assert proxy.thoughts() == [WITHHELD] and proxy.notes() == ["redact_failed"]
    await until(lambda: "ran too long" in proxy.state_dir.with_name("stderr.txt").read_text())


async def test_nothing_is_logged_raw_when_the_patterns_fail(start, upstream, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(patterns.Matcher, "redact", fail)
    proxy = await start(redacting(EMAIL))
    upstream.will(reply(think("ann@example.com")), reply("ann@example.com"))
    assert (await post(proxy.url, request("ann@example.com"))).status == 200
    await until(lambda: proxy.log("turn"))
    assert "ann@" not in log_text(proxy) and proxy.notes() == ["redact_failed"]


KEY_FILE = "-----BEGIN KEY-----\n" + "s3cret\n" * 4000 + "-----END KEY-----"


@pytest.mark.parametrize("write", [str, lambda text: json.dumps([text])], ids=["plain", "json"])
@pytest.mark.parametrize(
    ("pattern", "secret"),
    [
        (EMAIL, "s3cret.josé@example.com"),
        (r"s3cret(?= is the PIN)", "s3cret is the PIN"),
        (r"(?s)-----BEGIN KEY.*?END KEY-----", KEY_FILE),
        (r"(?s)-----BEGIN KEY[\w\sé-]*END KEY-----", KEY_FILE.replace("cret", "cré")),
        (r"(?sx) -----BEGIN.*?END | \d  # or a digit", KEY_FILE),
    ],
    ids=["short", "lookahead", "past the margin", "escape at the margin", "a match inside"],
)
def test_a_secret_that_straddles_the_cut_shows_no_part(write, pattern, secret):
    for before in range(70, 101, 2):
        text = write("." * (before - 1) + " " + secret + " and more" * 2000)
        kept = patterns.redact([regex.compile(pattern)], text, True, 100)
        assert "s3" not in kept and "BEGIN" not in kept and "." * 69 in kept


def test_a_string_of_json_is_matched_by_itself_in_a_text_that_is_cut():
    text = json.dumps(["a 1234", "1234", "Bearer " + "x" * 20_000 + "="])
    found = [regex.compile(r"^\d{4}$"), regex.compile(r"^Bearer \w+=$")]
    assert patterns.redact(found, text, True, 100) == '["a 1234", "[redacted]", "[redacted]'


def test_text_far_past_the_cut_is_not_matched():
    text = "word " * 5000 + "a" * 60
    assert patterns.redact([regex.compile(ENDLESS)], text, False, 9) == "word word"


def test_an_escape_in_json_hides_no_match():
    found = [regex.compile(EMAIL), regex.compile(r"\bTX\d+"), regex.compile(r'(?<="pin": )\d+')]
    text = json.dumps({"to": "josé@example.com", "note": "a\nTX12", "pin": 1234})
    expected = r'{"to": "[redacted]", "note": "a\n[redacted]", "pin": [redacted]}'
    assert patterns.redact(found, text, may_be_json=True) == expected


@pytest.mark.parametrize("may_be_json", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        ascii,
        lambda value: f"Found: {json.dumps(value)}\n{json.dumps(value)}",
        lambda value: json.dumps({"body": json.dumps(value)}),
        lambda value: json.dumps([json.dumps([json.dumps(value)])]),
        lambda value: json.dumps(value)[:-1],
    ],
    ids=["json", "python", "among words", "nested", "nested twice", "cut"],
)
def test_an_escape_hides_no_match_in_any_text(write, may_be_json):
    found = [regex.compile(EMAIL), regex.compile(r"\bTX\d+")]
    text = write({"é": "é", "to": "josé.garcía@example.com", "note": "a\nTX12\t"})
    expected = write({"é": "é", "to": "[redacted]", "note": "a\n[redacted]\t"})
    assert patterns.redact(found, text, may_be_json) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"CORP\tom@example.com", r"CORP\[redacted]"),
        (r"to \ud842\udfb7\u7530@example.com!", "to [redacted]!"),
        (r"ann\u0040example.com \ud842 \u12", r"[redacted] \ud842 \u12"),
        ("\\" * 200_000, "\\" * 200_000),
    ],
    ids=["no escape", "surrogate pair", "broken escapes", "long run"],
)
def test_a_backslash_is_read_both_ways(text, expected):
    assert patterns.redact([regex.compile(EMAIL)], text) == expected


async def test_a_listener_that_raises_fails_no_turn(upstream, tmp_path, stream):
    class Broken(Listener):
        def thought(self, event):
            raise RuntimeError(KEY)

        turn = fault = close = thought

    upstream.will(reply(think("Hm.")), reply("Hi."))
    async with embedded(upstream.url, tmp_path, Broken()) as proxy:
        answer = await post(proxy.url, request("Hi", stream=stream))
    assert answer.message()["content"][0]["text"] == "Hi."
    assert proxy.log("turn")[0]["error"] is None
    assert "in Broken" in proxy.reports[0] and KEY not in proxy.reports[0]
