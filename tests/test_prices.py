import subprocess
import sys
from datetime import UTC, datetime

import pytest
from genai_prices import Usage, calc_price

from proxy.prices import UNKNOWN, Dollars, Place, Price, Prices, Tokens, show
from tests.support.proxies import ROOT, clean_environment

WHEN = datetime(2026, 6, 1, tzinfo=UTC)
ARN = "arn:aws:bedrock:eu-west-1:1:inference-profile/"


@pytest.mark.parametrize("fresh", [100, 99_000, 100_000, 400_000])  # 101,000 more are cached.
@pytest.mark.parametrize(
    ("model", "provider"),
    [
        ("claude-sonnet-4-5", "anthropic"),
        ("Claude-Opus-4-6", "anthropic"),
        ("claude-haiku-5-5", "anthropic"),
        ("claude-opus-5-6", "anthropic"),
        ("claude-sonnet-5-6", "anthropic"),
        ("global.anthropic.claude-sonnet-5-6", "aws"),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws"),
        ("global.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws"),
        (ARN + "eu.anthropic.claude-haiku-4-5-20251001-v1:0", "aws"),
        ("claude-sonnet-4-5@20250929", "google"),
    ],
)
def test_it_agrees_with_the_package_s_own_arithmetic(model, provider, fresh):
    tokens = Tokens(fresh, output=700, cache_write=600, hour_cache_write=400, cache_read=100_000)
    usage = Usage(
        input_tokens=tokens.context,
        output_tokens=700,
        cache_write_tokens=1000,
        cache_write_1h_tokens=400,
        cache_read_tokens=100_000,
    )
    name = model.removeprefix(ARN)
    theirs = calc_price(usage, name, provider_id=provider, genai_request_timestamp=WHEN)
    ours = Prices().find(model, WHEN, tokens.context).of(tokens)
    assert ours.exact == pytest.approx(float(theirs.total_price))


def test_a_call_has_the_price_of_its_day():
    prices = Prices()
    before = datetime(2026, 3, 12, 23, 59, tzinfo=UTC)  # The long-context tier ended next day.
    assert prices.find("claude-opus-4-6", before, 300_000).input == 10
    assert prices.find("claude-opus-4-6", WHEN, 300_000).input == 5


def test_fast_mode_has_its_own_price_or_none():
    assert Prices().find("claude-opus-5", WHEN, fast=True).output == 50
    assert Prices().find("claude-3-haiku-20240307", WHEN, fast=True) is None


@pytest.mark.parametrize("model", [None, "", "claude-prod-7", "my-llama", ARN + "x", "\ud800"])
def test_an_unknown_model_has_no_price(model):
    assert Prices().find(model, WHEN) is None


def test_the_config_s_first_match_wins_and_cache_prices_follow_the_input():
    own = [("claude-SONNET-*", {"input": 2, "output": 8}), ("*", {"input": 0, "output": 0})]
    assert Prices(own).find("claude-sonnet-4-5", WHEN, 10**6) == Price(2, 8, 2.5, 4, 0.2)
    assert Prices(own).find("my-llama", WHEN).of(Tokens(input=9)) == Dollars(0, complete=True)


def test_a_search_with_no_known_fee_leaves_the_cost_open():
    tokens = Tokens(output=10**6, searches=3)
    assert Prices().find("claude-haiku-4-5", WHEN).of(tokens).exact == 5.03
    assert Price(1, 5, 1, 1, 1).of(tokens) == Dollars(5, complete=False)


@pytest.mark.parametrize(
    ("amount", "text", "exact"),
    [
        (Dollars(), "$0.00", 0),
        (Dollars(1234.5), "$1,234.50", 1234.5),
        (Dollars(0.042) / 10, "$0.0042", 0.0042),
        (Dollars(0.00001), "<$0.0001", 0.00001),
        (UNKNOWN, "unknown", None),
        (Dollars() + UNKNOWN, "unknown", None),
        ((Dollars(3) + UNKNOWN) / 2, "$1.50+", None),
    ],
)
def test_an_unknown_amount_never_reads_as_zero(amount, text, exact):
    assert (show(amount), amount.exact) == (text, exact)


def test_serving_does_not_import_the_price_list():
    code = "import sys, proxy.cli.serve, proxy.viewer.app; sys.exit('genai_prices' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=clean_environment())
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("model", "dollars"),
    [
        ("anthropic.claude-haiku-4-5", Dollars(1.1)),
        ("global.anthropic.claude-haiku-4-5", Dollars(1)),
        (ARN + "apac.anthropic.claude-opus-5", Dollars(5.5)),
        ("global.anthropic.claude-opus-4-1-20250805-v1:0", Dollars(15)),
        ("us-gov.anthropic.claude-opus-5-v1:0", Dollars(5, complete=False)),
        ("claude-mythos-5-2@default", Dollars(8)),
    ],
)
def test_a_cloud_id_that_the_list_lacks_has_its_model_s_price(model, dollars):
    found = Prices().find(model, WHEN).of(Tokens(input=10**6))
    assert (found.known, found.complete) == (pytest.approx(dollars.known), dollars.complete)


@pytest.mark.parametrize("place", Place)
def test_a_price_from_the_config_is_the_same_everywhere(place):
    own = [("*", {"input": 2, "output": 8})]
    assert Prices(own).find("claude-opus-5", WHEN, place=place) == Price(2, 8, 2.5, 4, 0.2)
