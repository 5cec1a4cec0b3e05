"""Every setting, with its type and its default. `typed.py` checks values against these types."""

import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta
from regex import Pattern

from proxy.config.clouds import CLOUDS
from proxy.config.typed import ANY_CASE, SECRET, VERBATIM, types_of
from proxy.core.policy.models import ModelTable
from proxy.core.policy.routes import DEFAULT, Route

MB = 1 << 20
SQLITE = "sqlite:///"
GOOD_UPSTREAM = (
    "Use an http:// or https:// URL with no query or password, such as https://api.anthropic.com."
)


def _matching(pattern: str, fix: str) -> Meta:
    return Meta(pattern=f"^(?:{pattern})$", description=fix)


_Word = Annotated[str, Meta(min_length=1)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Positive = Annotated[
    float, Meta(gt=0, lt=1e7, description="Use a number above 0 and below 10000000.")
]
_Dollars = Annotated[
    float, Meta(ge=0, lt=1e6, description="Use a number: dollars for a million tokens.")
]
_Store = Annotated[
    str,
    _matching("|(sqlite:///|rediss?://).*", "Use sqlite:///PATH, redis://HOST or rediss://HOST."),
    SECRET,
]
_Variable = Annotated[
    str,
    _matching(r"|[A-Za-z_]\w*", "Give the name of an environment variable, not the key itself."),
    SECRET,
]
_Owner = Annotated[
    str,
    _matching(
        r"credential|route|header\s*:\s*[a-z0-9][a-z0-9_.-]*",
        "Use credential, route or header:NAME, such as header:x-user-id.",
    ),
    ANY_CASE,
]
_Platform = Annotated[
    str, _matching("|".join(["", *CLOUDS]), f"Use one of: {', '.join(CLOUDS)}."), ANY_CASE
]
_Region = Annotated[
    str, _matching("|[a-z]+(-[a-z]+)+-[0-9]+", "Use an AWS region, such as us-east-1."), ANY_CASE
]


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "think-proxy"


@dataclass(frozen=True, slots=True)
class Config:
    routes: Mapping[str, Route] = field(default_factory=lambda: {DEFAULT: Route()})
    model_table: ModelTable = ()
    file: Path | None = None
    #: The flags that this was loaded with, so that a reload keeps them.
    flags: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: The config's own prices: a glob of model names, and values for some of `PRICE_KEYS`.
    prices: tuple[tuple[str, Mapping[str, float]], ...] = ()

    host: _Word = "127.0.0.1"
    port: _Port = 8787
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    policies: Path | None = None
    state_dir: Path = field(default_factory=_default_state_dir)
    admin: bool = True
    admin_host: _Word = "127.0.0.1"
    admin_port: _Port | None = None
    admin_token: Annotated[str, SECRET] = field(default="", repr=False)
    metrics_token: Annotated[str, SECRET] = field(default="", repr=False)

    store: _Store = field(default="", repr=False)
    store_days: _Positive = 30
    store_timeout_seconds: _Positive = 5

    log_thoughts: bool = True
    log_content: bool = False
    redact: tuple[Pattern[str], ...] = ()
    log_file_mb: _Positive = 128
    log_files: Annotated[int, Meta(ge=1, le=100_000)] = 30
    log_days: _Positive = 30

    max_body_mb: _Positive = 128
    max_relay_mb: _Positive = 512
    max_held_mb: _Positive = 1024
    max_line_mb: _Positive = 128
    max_turns: Annotated[int, Meta(ge=1, le=1_000_000)] = 4096
    idle_seconds: _Positive = 900
    turn_seconds: _Positive = 14400
    ping_seconds: _Positive = 10
    grace_seconds: _Positive = 25


#: What may be set of a `Route`. `load.py` reads `think` and `split`, which take several forms.
ROUTE_KEYS: dict[str, Any] = {
    "upstream": Annotated[str, _matching(r"(?i:https?)://[^\s?#@]+", GOOD_UPSTREAM), SECRET],
    "policy": Annotated[_Word, ANY_CASE],
    "think": Any,
    "split": Any,
    "models": tuple[_Word, ...],
    "only_with_tools": bool,
    "max_rounds": Annotated[int, Meta(ge=1, le=1000)],
    "usage": Literal["context", "billed"],
    "locked": bool,
    "owner": _Owner,
    "hold_text": bool,
    "cache": bool,
    "platform": _Platform,
    "auth": Literal["caller", "aws"],
    "aws_region": _Region,
    "ca_file": str,
    "guards": str,
    "api_key_env": _Variable,
    "proxy_key_env": _Variable,
}
MODEL_KEYS: dict[str, Any] = {
    "mode": Literal["tool", "native"],
    "thinking": Literal["default", "adaptive", "budget", "none"],
    "display": Literal["omitted", "summarized"],
}
PRICE_KEYS = dict.fromkeys(("input", "output", "cache_write", "cache_read"), _Dollars)
SECTIONS = ("routes", "model_table", "prices")
TOP_KEYS: dict[str, Any] = {
    **ROUTE_KEYS,
    **{
        key: kind
        for key, kind in types_of(Config).items()
        if key not in (*SECTIONS, "file", "flags")
    },
    "redact": Annotated[tuple[_Word, ...], VERBATIM, SECRET],
}
#: Settings that hold until the next start. All others follow the file as it changes.
START_KEYS = (
    *("host", "port", "workers", "state_dir"),
    *("admin", "admin_host", "admin_port", "admin_token", "metrics_token"),
    *("store", "store_days", "store_timeout_seconds", "log_file_mb", "log_files", "log_days"),
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
