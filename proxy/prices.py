"""What a model's tokens cost, and sums of dollars that may be only partly known.

    prices = Prices(config.prices)
    price = prices.find("claude-sonnet-4-6", when, context=1200)
    print(show(price.of(Tokens(input=1200, output=300)) if price else UNKNOWN))

`proxy.log.cost` prices a whole turn of the log.
"""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from enum import IntEnum, auto
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from proxy.core.policy.models import matches, version_of

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

#: What the API charges for the cache, as multiples of the input price.
_WRITE, _HOUR_WRITE, _READ = 1.25, 2.0, 0.1
_MILLION = 1_000_000
#: What keeping a call in one part of the world costs, as a multiple of each token's list price.
_PREMIUM = 1.1
#: The first versions that have it: on a cloud's regional endpoints, and for US-only inference.
_REGIONAL_SINCE, _US_ONLY_SINCE = (4, 5), (4, 6)
#: It may be the end of an ARN. The groups are the profile's scope and Anthropic's own id.
_BEDROCK_ID = re.compile(r"(?:.*/)?(?:([a-z-]+)\.)?anthropic\.(claude.*?)(?:-v\d[\w:]*)?")


class Place(IntEnum):
    """Where a call ran, as far as its price goes. A Bedrock id says so itself."""

    ANYWHERE = auto()
    US_ONLY = auto()
    REGION = auto()
    #: On a cloud, through an endpoint that may have been regional.
    UNKNOWN = auto()


class Dollars(msgspec.Struct, frozen=True, gc=False):
    """An amount. If it is not `complete`, more than `known` may have been billed."""

    known: float = 0.0
    complete: bool = True

    def __add__(self, other: "Dollars") -> "Dollars":
        return Dollars(self.known + other.known, self.complete and other.complete)

    def __truediv__(self, count: float) -> "Dollars":
        return Dollars(self.known / count, self.complete)

    @property
    def exact(self) -> float | None:
        """The amount for JSON: None unless all of it is known."""
        return round(self.known, 8) if self.complete else None


UNKNOWN = Dollars(0.0, complete=False)


def show(amount: Dollars) -> str:
    """`$12.30`, `$0.0042`, `$12.30+` when that is only the known part, or `unknown`."""
    known, more = amount.known, "" if amount.complete else "+"
    if known == 0:
        return "$0.00" if amount.complete else "unknown"
    if known < 0.00005:
        return "<$0.0001" if amount.complete else "unknown"
    return f"${known:,.{2 if known >= 0.095 else 4}f}{more}"


class Tokens(msgspec.Struct, gc=False):
    """What one call to a model used. No count is a part of another."""

    input: int = 0
    output: int = 0
    cache_write: int = 0
    hour_cache_write: int = 0
    cache_read: int = 0
    #: Web searches, which have a fee of their own.
    searches: int = 0

    @property
    def context(self) -> int:
        return self.input + self.cache_write + self.hour_cache_write + self.cache_read


class Price(msgspec.Struct, frozen=True, gc=False):
    """Dollars for a million tokens of each kind."""

    input: float
    output: float
    cache_write: float
    hour_cache_write: float
    cache_read: float
    #: For one web search, if it is known.
    search: float | None = None
    #: If not, these are the least that the tokens can have cost.
    complete: bool = True

    def times(self, factor: float) -> "Price":
        """For tokens only. A search costs the same everywhere."""
        rates = (self.input, self.output, self.cache_write, self.hour_cache_write, self.cache_read)
        input_, output, write, hour_write, read = (rate * factor for rate in rates)
        return Price(input_, output, write, hour_write, read, self.search, self.complete)

    def of(self, tokens: Tokens) -> Dollars:
        millionths = (
            tokens.input * self.input
            + tokens.output * self.output
            + tokens.cache_write * self.cache_write
            + tokens.hour_cache_write * self.hour_cache_write
            + tokens.cache_read * self.cache_read
        )
        fees = tokens.searches * (self.search or 0)
        fees_known = not tokens.searches or self.search is not None
        return Dollars(millionths / _MILLION + fees, self.complete and fees_known)

    def saving_on(self, tokens: Tokens) -> float:
        """How many dollars more these tokens would have cost with no cache."""
        millionths = (
            tokens.cache_write * (self.input - self.cache_write)
            + tokens.hour_cache_write * (self.input - self.hour_cache_write)
            + tokens.cache_read * (self.input - self.cache_read)
        )
        return millionths / _MILLION


FREE = Price(0, 0, 0, 0, 0, 0)
#: For weighing one kind of input against another, whatever the model.
USUAL_RATES = Price(1, 0, _WRITE, _HOUR_WRITE, _READ)


#: Each price holds for a whole call whose context is above its number. The highest comes first.
_Tiers = tuple[tuple[int, Price], ...]


class Prices:
    """The config's own prices, and then those that come with `genai-prices`."""

    def __init__(self, own: Iterable[tuple[str, Mapping[str, float]]] = ()) -> None:
        self._own = [(glob, _price(row)) for glob, row in own]
        # Callers choose the model's name, so what is remembered must be bounded.
        self._tiers = lru_cache(maxsize=4096)(self._look_up)

    def find(
        self,
        model: str | None,
        when: datetime,
        context: int = 0,
        fast: bool = False,
        place: Place = Place.ANYWHERE,
    ) -> Price | None:
        """The price of a call at that time, with that many input tokens. None if unknown."""
        if not model:
            return None
        # Prices change on the hour: on a new day, or for a provider's quiet hours.
        for above, price in self._tiers(model[:200], int(when.timestamp() // 3600), fast, place):
            if context > above:
                return price
        return None

    def _look_up(self, model: str, hour: int, fast: bool, place: Place) -> _Tiers:
        for glob, price in self._own:
            if matches(model, glob):
                return ((-1, price),)
        listed, place = _listing(model.lower(), place)
        if listed is None:
            return ()
        when = datetime.fromtimestamp(hour * 3600, UTC)
        usual = listed.get_prices(when)
        rates = listed.get_prices(when, {"speed": "fast"}) if fast else usual
        if fast and rates == usual:  # Fast mode is never the usual price.
            return ()
        return tuple((above, _in_place(price, model, place)) for above, price in _tiers(rates))


def _in_place(price: Price, model: str, place: Place) -> Price:
    since = _US_ONLY_SINCE if place is Place.US_ONLY else _REGIONAL_SINCE
    if place is Place.ANYWHERE or version_of(model) < since:
        return price
    if place is Place.UNKNOWN:
        return msgspec.structs.replace(price, complete=False)
    return price.times(_PREMIUM)


def _price(row: Mapping[str, float]) -> Price:
    """Cache prices that are left out are the API's usual multiples."""
    base = row["input"]
    write = row.get("cache_write", base * _WRITE)
    hour_write = row.get("cache_write_1h", write * _HOUR_WRITE / _WRITE)
    read = row.get("cache_read", base * _READ)
    return Price(base, row["output"], write, hour_write, read, row.get("search"))


@lru_cache(maxsize=4096)
def _listing(model: str, place: Place) -> "tuple[ModelInfo | None, Place]":
    """The model's row in the price list, and the place whose premium is still to be added.

    The clouds' rows miss some ids. Their global endpoints charge what Anthropic does.
    """
    if bedrock := _BEDROCK_ID.fullmatch(model):
        if listed := _row(model.rpartition("/")[2], "aws"):
            return listed, Place.ANYWHERE  # These rows have the premium in them.
        scope, own_id = bedrock.groups()
        # GovCloud has prices of its own.
        place = {"global": Place.ANYWHERE, "us-gov": Place.UNKNOWN}.get(scope, Place.REGION)
        return _row(own_id, "anthropic"), place
    if is_vertex_id(model):
        return _row(model, "google") or _row(model.partition("@")[0], "anthropic"), place
    return _row(model), place


def is_vertex_id(model: str) -> bool:
    """Only the older ids tell. Newer ones are the same as Anthropic's."""
    return "@" in model and "claude" in model.lower()


def _row(model: str, seller: str = "") -> "ModelInfo | None":
    """With no `seller`, the one that the model's name points to."""
    # The import takes a third of a second. Only `UpdatePrices` would use the network.
    from genai_prices.data import providers

    if seller:
        sellers = [each for each in providers if each.id == seller]
    else:
        sellers = [
            each for each in providers if each.model_match and each.model_match.is_match(model)
        ]
    return sellers[0].find_model(model, all_providers=providers) if sellers else None


def _tiers(listed: "ModelPrice") -> _Tiers:
    kinds = ("input", "output", "cache_write", "cache_write_1h", "cache_read")
    given = {kind: vars(listed).get(f"{kind}_mtok") for kind in kinds}
    rates = {kind: rate for kind, rate in given.items() if rate is not None}
    if "input" not in rates or "output" not in rates:
        return ()
    if for_thousand := vars(listed).get("web_searches_kcount"):
        rates["search"] = for_thousand / 1000
    starts = {-1} | {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
    return tuple(
        (start, _price({kind: _rate_above(start, rate) for kind, rate in rates.items()}))
        for start in sorted(starts, reverse=True)
    )


def _rate_above(start: int, rate: Any) -> float:
    """`rate` is a number, or a `base` with rising `tiers`."""
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
