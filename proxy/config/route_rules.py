"""The rules that tie one of a route's settings to another."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from proxy.config import clouds
from proxy.config.schema import NO_VERSION
from proxy.core.policy.routes import DEFAULT, Route
from proxy.errors import UserError


def check_route(route: Route, file: Path | None) -> Route:
    """The route as it is used. Raises `UserError` if its settings do not go together."""
    if problem := _platform_problem(route) or _credential_problem(route):
        raise UserError(f"{file or 'environment'}: route {route.name}: {problem}")
    if not urlsplit(route.upstream).path.endswith("/v1"):
        return route
    if clouds.cloud_of(route) is clouds.VERTEX:  # whose clients' base URL ends so
        return replace(route, upstream=route.upstream.removesuffix("/v1"))
    where = "upstream" if route.name == DEFAULT else f"routes.{route.name}.upstream"
    raise UserError(f"{f'{file}: ' if file else ''}{where}: the value is not valid. {NO_VERSION}")


def _platform_problem(route: Route) -> str:
    by_host = clouds.by_host(route.upstream)
    if by_host and route.platform not in ("", by_host.name):
        return (
            f"platform is {route.platform}, but the upstream is {by_host.title}. "
            "Set upstream to the cloud's endpoint."
        )
    return ""


def _credential_problem(route: Route) -> str:
    if route.auth != "aws":
        if bool(route.api_key_env) == bool(route.proxy_key_env):
            return ""
        return (
            "set both api_key_env and proxy_key_env, or neither. A route that holds the "
            "upstream's key must ask its callers for one."
        )
    cloud, region = clouds.cloud_of(route), clouds.aws_region(route)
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
