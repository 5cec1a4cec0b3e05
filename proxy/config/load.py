"""Merge the file, the variables and the flags into one checked `Config`."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import regex

from proxy import text
from proxy.config import clouds, typed
from proxy.config.arms import read_split
from proxy.config.schema import (
    GOOD_UPSTREAM,
    MODEL_KEYS,
    PRICE_KEYS,
    ROUTE_KEYS,
    SECTIONS,
    SQLITE,
    TOP_KEYS,
    Config,
    is_loopback,
)
from proxy.core.policy import models
from proxy.core.policy.routes import DEFAULT, THINK_VALUES, Route
from proxy.errors import UserError

_NO_VERSION = "Leave out /v1 and what follows: the caller's path brings it."


def load(flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Config:
    """`flags` maps settings, and `config` for the file, to values. `None` means not given.

    Its `command_key_env` names a variable with a proxy key that was made for one command.
    """
    name = flags.get("config") or environ.get("THINK_PROXY_CONFIG")
    file = Path(os.path.expanduser(name)).absolute() if name else None
    table = _read(file) if file else {}
    route_tables, model_tables, price_tables = (_section(table, key, file) for key in SECTIONS)

    # The sections are out of the table by now, and are named only as hints for a misspelt key.
    values = _check(table, TOP_KEYS | dict.fromkeys(SECTIONS), file)
    for key in TOP_KEYS:
        variable = f"THINK_PROXY_{key.upper()}"
        if flags.get(key) is not None:
            values |= _check_one(key, flags[key], "--" + key.replace("_", "-"))
        # Kubernetes sets THINK_PROXY_PORT=tcp://… in every pod beside a service of this name.
        elif environ.get(variable) and not (key == "port" and "://" in environ[variable]):
            values |= _check_one(key, environ[variable], variable)

    if "models" in values:
        raise UserError(f"{file or 'THINK_PROXY_MODELS'}: models: put it under [routes.NAME].")
    default = Route(**{key: values.pop(key) for key in ROUTE_KEYS if key in values})
    routes = {DEFAULT: default}
    for title, settings in route_tables.items():
        name = title.lower()
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name):
            raise UserError(
                f"{file}: routes.{title}: a route's name stands in URLs. "
                "Use letters, digits, '-', '_' and '.'."
            )
        if name in routes:
            raise UserError(
                f"{file}: routes.{title}: the name is taken (letter case does not count, and the "
                "top-level settings are the route named default). Rename it."
            )
        routes[name] = _inherit(
            default, name, _check(settings, ROUTE_KEYS, file, f"routes.{title}.")
        )
    for name, route in routes.items():
        if route.auth == "aws" and flags.get("command_key_env"):
            route = _for_one_command(route, flags["command_key_env"])
        routes[name] = _checked_route(route, file)
    model_table = tuple((glob, _model(glob, row, file)) for glob, row in model_tables.items())
    prices = tuple((glob, _price(glob, row, file)) for glob, row in price_tables.items())
    config = Config(routes, model_table, file, dict(flags), prices, **values)
    if config.admin and not config.admin_token and not is_loopback(config.admin_host):
        raise UserError(
            f"{file or 'environment'}: admin_host: beyond loopback the admin listener needs a "
            "token. Set THINK_PROXY_ADMIN_TOKEN."
        )
    if config.metrics_token and config.metrics_token == config.admin_token:
        raise UserError(
            f"{file or 'environment'}: metrics_token: it is the same as admin_token, so it would "
            "open every conversation. Give it another value."
        )
    return config


def _inherit(default: Route, name: str, own: Mapping[str, Any]) -> Route:
    """A route with its own settings, and those of the top level that still apply to it."""
    inherited = default
    upstream = own.get("upstream", default.upstream)
    if upstream != default.upstream:
        inherited = replace(inherited, platform="", aws_region="")
    if _origin(upstream) != _origin(default.upstream):
        # `proxy_key_env` stays, or the keys that callers bring would go to the other host.
        inherited = replace(inherited, api_key_env="", auth="caller")
    if "think" in own or "policy" in own:  # which an inherited split would overrule
        inherited = replace(inherited, split=())
    return replace(inherited, name=name, **own)


def _origin(upstream: str) -> tuple[str, str | None, int]:
    url = urlsplit(upstream)
    usual_port = 443 if url.scheme == "https" else 80
    return url.scheme, url.hostname, usual_port if url.port is None else url.port


def _for_one_command(route: Route, key_env: str) -> Route:
    """The key is new each time, and a later command must still find this one's hidden rounds."""
    owner = "route" if route.owner == "credential" else route.owner
    return replace(route, proxy_key_env=key_env, owner=owner)


def _model(glob: str, row: Mapping[str, Any], file: Path | None) -> models.Model:
    return replace(models.describe(glob), **_check(row, MODEL_KEYS, file, f'model_table."{glob}".'))


def _price(glob: str, row: Mapping[str, Any], file: Path | None) -> dict[str, float]:
    price = _check(row, PRICE_KEYS, file, f'prices."{glob}".')
    if not {"input", "output"} <= price.keys():
        raise UserError(f'{file}: prices."{glob}": set both input and output.')
    return price


def _read(file: Path) -> dict[str, Any]:
    try:
        return typed.folded(tomllib.loads(text.decode(file.read_bytes())))
    except OSError as error:
        raise UserError(f"{file}: cannot read the config: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file}: not valid TOML: {error}. Text needs quotes.") from None
    except typed.Mistake as mistake:
        raise UserError(f"{file}: {mistake}") from None


def _section(table: dict[str, Any], key: str, file: Path | None) -> dict[str, dict[str, Any]]:
    """Takes it out of the table."""
    rows = table.pop(key, {})
    if not isinstance(rows, dict) or not all(isinstance(row, dict) for row in rows.values()):
        raise UserError(f"{file}: {key}: write each entry as a section, [{key}.NAME].")
    return rows


def _check(
    table: Mapping[str, Any], types: Mapping[str, Any], file: Path | None, prefix: str = ""
) -> dict[str, Any]:
    """The settings in one table of the file."""
    try:
        values = typed.checked(table, types)
        return {key: _as_used(key, value, file) for key, value in values.items()}
    except typed.Mistake as mistake:
        fix = mistake.fix
        if mistake.key in TOP_KEYS and mistake.key not in types:
            fix = "move it to the top of the file, above any [section]."
        raise UserError(f"{file}: {prefix}{mistake.key}: {fix}") from None


def _check_one(key: str, value: Any, source: str) -> dict[str, Any]:
    """The setting that a flag or a variable gives."""
    try:
        return {key: _as_used(key, typed.checked({key: value}, TOP_KEYS)[key], None)}
    except typed.Mistake as mistake:
        raise UserError(f"{source}: {mistake.fix}") from None


def _as_used(key: str, value: Any, file: Path | None) -> Any:
    """A value of the right type, in the form that the proxy uses. Raises `typed.Mistake`."""
    try:
        match key:
            case "policies" | "state_dir":
                return _absolute(value, file)
            case "guards" | "ca_file" if value:
                return str(_absolute(value, file))
            case "store" if value.startswith(SQLITE):
                return f"{SQLITE}{_absolute(value.removeprefix(SQLITE), file)}"
            case "upstream":
                return _upstream(value)
            case "owner":
                return "".join(value.split())
            case "think":
                return THINK_VALUES[str(value).lower()]
            case "split":
                return read_split(value)
            case "redact":
                return tuple(map(regex.compile, value))
        return value
    except KeyError:
        fix = f"Use one of: {', '.join(THINK_VALUES)}."
    except regex.error as error:
        fix = f"Fix the regular expression: {error}."
    except ValueError as error:
        fix = str(error)
    # A URL may hold a password, and a pattern may be the secret itself.
    shown = "the value" if key in ("upstream", "redact") else repr(value)
    raise typed.Mistake(key, f"{shown} is not valid. {fix}")


def _absolute(path: str | Path, file: Path | None) -> Path:
    expanded = Path(os.path.expanduser(path))
    return file.parent / expanded if file else expanded.absolute()


def _upstream(written: str) -> str:
    try:
        _, host, port = _origin(written)
    except ValueError:
        host, port = None, 0
    if not host or port == 0:
        raise ValueError(GOOD_UPSTREAM)
    upstream = written.rstrip("/")
    if upstream.endswith("/v1/messages"):
        raise ValueError(_NO_VERSION)
    return upstream


def _checked_route(route: Route, file: Path | None) -> Route:
    """The route as it is used. Raises `UserError` if its settings do not go together."""
    if problem := _platform_problem(route) or _credential_problem(route):
        raise UserError(f"{file or 'environment'}: route {route.name}: {problem}")
    if not urlsplit(route.upstream).path.endswith("/v1"):
        return route
    if clouds.cloud_of(route) is clouds.VERTEX:  # whose clients' base URL ends so
        return replace(route, upstream=route.upstream.removesuffix("/v1"))
    where = "upstream" if route.name == DEFAULT else f"routes.{route.name}.upstream"
    raise UserError(f"{f'{file}: ' if file else ''}{where}: the value is not valid. {_NO_VERSION}")


def _platform_problem(route: Route) -> str:
    by_host = clouds.by_host(route.upstream)
    if by_host and route.platform not in ("", by_host.name):
        return (
            f"platform is {route.platform}, but the upstream is {by_host.title}. "
            "Set upstream to the cloud's endpoint."
        )
    return ""


def _credential_problem(route: Route) -> str:
    cloud, region = clouds.cloud_of(route), clouds.aws_region(route)
    if route.auth != "aws":
        if route.api_key_env and not route.proxy_key_env:
            return (
                "set both api_key_env and proxy_key_env, or neither. A route that holds the "
                "upstream's key must ask its callers for one."
            )
        if cloud and route.proxy_key_env and not route.api_key_env:
            return (
                f"it asks for a proxy key, but holds no credential for {cloud.title}, and none is "
                'inherited from another host. Set api_key_env or auth, or proxy_key_env = "".'
            )
        return ""
    if route.api_key_env:
        return 'auth = "aws" and api_key_env each give the upstream a credential. Keep one.'
    if cloud and not cloud.aws_service:
        return (
            f'auth = "aws" would send AWS credentials to {cloud.title}. '
            'Set upstream to an endpoint of AWS, or auth to "caller".'
        )
    if not region:
        return 'auth = "aws" needs aws_region, because the upstream\'s host names no region.'
    if route.aws_region not in ("", region):
        return f"aws_region is {route.aws_region}, but the upstream is in {region}. Remove it."
    return ""
