import asyncio
import socket
import ssl

import pytest
import trustme

from proxy import config
from proxy.errors import UserError
from proxy.lab.draft.author import Author, NoAnswer, Refused
from proxy.log.cost import cost_of
from proxy.prices import Prices
from tests.support.ports import refusing_url
from tests.support.proxies import KEY
from tests.support.replies import Raw, error, reply, stream_of, thinking
from tests.support.upstream import Upstream

MODEL = "claude-sonnet-4-5"


def author(url, **settings):
    return Author(config.load({"upstream": url, **settings}, {}), MODEL)


async def ask(url, **settings):
    return await asyncio.to_thread(author(url, **settings).ask, "Write.", system="Be brief.")


async def test_the_question_goes_to_the_upstream_and_not_to_the_base_url(upstream, monkeypatch):
    upstream.will(reply(thinking("Hm."), "One, ", "two."))
    async with Upstream() as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", other.url)
        answer = await ask(upstream.url)
    assert not other.received
    assert answer.text == "One, two."
    assert (answer.usage["input_tokens"], answer.usage["output_tokens"]) == (110, 7)
    assert upstream.seen[0]["system"] == "Be brief." and "tools" not in upstream.seen[0]


async def test_the_models_route_brings_its_ca_and_its_key_alone(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("HELD", "held-key")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", f"authorization: Bearer {KEY}\nX-Api-Key: {KEY}")
    secure = await Upstream().start(context)
    try:
        (file := tmp_path / "config.toml").write_text(
            f'[routes.own]\nmodels = ["claude-*"]\nupstream = "{secure.url}"\nca_file = "ca.pem"\n'
            'api_key_env = "HELD"\nproxy_key_env = "CALLERS"'
        )
        secure.will(reply("Yes."))
        assert (await ask(secure.url + "/default", config=file)).text == "Yes."
    finally:
        await secure.__aexit__()
    [received] = secure.received
    assert received.target == "/v1/messages"
    assert received.headers.getall("Authorization") == ["Bearer held-key"]
    assert KEY not in str(received.headers)


@pytest.mark.parametrize(
    ("environment", "said"),
    [
        ({"ANTHROPIC_API_KEY": " "}, "Set ANTHROPIC_API_KEY"),
        ({"ANTHROPIC_API_KEY": "a\nb"}, "Copy it again"),
        ({"ANTHROPIC_BASE_URL": "https://gw.invalid"}, "names gw.invalid"),
    ],
)
def test_a_wrong_or_missing_key_is_found_with_nothing_sent(monkeypatch, environment, said):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=said):
        author(refusing_url())


def test_a_gateway_to_aws_is_not_given_anthropics_key():
    with pytest.raises(UserError, match="goes to AWS"):
        author(refusing_url(), auth="aws", aws_region="us-east-1")


async def test_a_refusal_is_reported_as_it_is_and_asked_only_once(upstream):
    details = {"type": "refusal", "category": "reasoning_extraction"}
    upstream.will(reply("I won't.", stop="refusal", extra={"stop_details": details}))
    with pytest.raises(Refused, match=r"refused.*reasoning_extraction.*I won't\.") as caught:
        await ask(upstream.url)
    assert len(upstream.received) == 1 and caught.value.partial.usage["output_tokens"] == 7


@pytest.mark.parametrize(
    ("answer", "said", "kept"),
    [
        (reply("abcdef", stop="max_tokens"), "cut off at the limit of 16000 tokens", "abcdef"),
        (reply("abcdef", fault="end", after=4), "the stream ended early", "ab"),
        (reply("abcdef", fault="cut", after=4), "connection to .* failed: peer closed", "ab"),
        (reply("abcdef", fault="error", after=4), "broke off: Overloaded", "ab"),
        (reply(" "), "answered with no text", " "),
        (error(401, "authentication_error", f"bad {KEY}"), r"answered 401: bad \[key\]$", ""),
        (Raw(b"<html>", "text/html"), "Is it a Messages API server", ""),
        (Raw(b"", status=307, headers={"Location": "/elsewhere"}), "answered 307", ""),
        (stream_of({"type": "message_stop"}), "not the Messages API's", ""),
    ],
)
async def test_a_failure_names_its_cause_and_keeps_what_came(upstream, answer, said, kept):
    upstream.will(answer)
    with pytest.raises(NoAnswer, match=said) as caught:
        await ask(upstream.url)
    assert caught.value.partial.text == kept and len(upstream.received) == 1


async def test_an_upstream_that_is_down_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(NoAnswer, match=f"{url} failed: .*refused"):
            await ask(url)


async def test_half_a_surrogate_pair_stops_neither_the_question_nor_the_answer(upstream):
    upstream.will(reply("b\ud83d"))
    answer = await asyncio.to_thread(author(upstream.url).ask, "a\ud83d")
    assert (upstream.seen[0]["messages"][0]["content"], answer.text) == ("a?", "b?")


@pytest.mark.parametrize(("category", "dollars"), [("cyber", 0), ("bio", 0.0003)])
async def test_a_refusal_before_any_output_is_priced_by_its_category(upstream, category, dollars):
    start = {"role": "assistant", "content": [], "usage": {"input_tokens": 100, "output_tokens": 0}}
    end = {"stop_reason": "refusal", "stop_details": {"type": "refusal", "category": category}}
    upstream.will(
        stream_of(
            {"type": "message_start", "message": start},
            {"type": "message_delta", "delta": end, "usage": {"output_tokens": 0}},
            {"type": "message_stop"},
        )
    )
    with pytest.raises(Refused) as refused:
        await ask(upstream.url)
    assert cost_of(refused.value.partial.as_turn(MODEL), Prices()).total.exact == dollars
