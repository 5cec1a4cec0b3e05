"""Routes, and what a request's `x-think*` headers may change about them."""

from collections.abc import Mapping
from dataclasses import dataclass

from proxy.core.policy import models
from proxy.core.wire.errors import ApiError, choices

DEFAULT = "default"
THINK_VALUES = {
    "on": "on",
    "true": "on",
    "1": "on",
    "off": "off",
    "false": "off",
    "0": "off",
    "tool": "tool",
    "native": "native",
}
#: Arms, each `MODE[:POLICY]`, and their weights.
Split = tuple[tuple[str, float], ...]


@dataclass(frozen=True, slots=True)
class Route:
    name: str = DEFAULT
    upstream: str = "https://api.anthropic.com"
    policy: str = "general"
    think: str = "on"
    #: If it has any arms, they take the place of `think` and `policy` in new conversations.
    split: Split = ()
    models: tuple[str, ...] = ()
    only_with_tools: bool = False
    max_rounds: int = 8
    usage: str = "context"
    locked: bool = False
    #: Set by `compare` for one trial. It names the turns in the log, and scopes their records.
    conversation: str = ""
    #: Whose records a request finds: `credential`, `route` or `header:NAME`.
    owner: str = "credential"
    #: Hide text that comes before a thought in the same round.
    hold_text: bool = False
    #: Add prompt-cache markers where they pay. None does so only for Claude's models.
    cache: bool | None = None
    #: The path of the guards file, if there is one.
    guards: str = ""
    #: `aws` has the proxy sign each round itself.
    auth: str = "caller"
    aws_region: str = ""
    #: The cloud that `upstream` belongs to, where its host does not say.
    platform: str = ""
    ca_file: str = ""
    api_key_env: str = ""
    proxy_key_env: str = ""


def named(routes: Mapping[str, Route], name: str) -> Route:
    if route := routes.get(name.strip().lower()):
        return route
    raise ApiError(400, f"there is no route {name[:80]!r}. {choices(name[:80], routes)}")


def for_model(routes: Mapping[str, Route], model: str) -> Route:
    for route in routes.values():
        if any(models.matches(model, pattern) for pattern in route.models):
            return route
    return routes[DEFAULT]


def overrides(route: Route, think: str | None, policy: str | None) -> tuple[str, str]:
    """The think setting and the policy's name, once the headers have had their say."""
    if think is None and policy is None:
        return route.think, route.policy
    setting = route.think if think is None else THINK_VALUES.get(think.strip().lower())
    if setting is None:
        raise ApiError(400, f"x-think is {think!r:.80}. Valid: {', '.join(THINK_VALUES)}.")
    name = route.policy if policy is None else policy.strip().lower()
    if route.locked and (setting, name) != (route.think, route.policy):
        raise ApiError(
            403, f"route {route.name} is locked. Remove the x-think and x-think-policy headers."
        )
    return setting, name
