"""The flags that stand for settings, shared by the commands."""

import os
import secrets
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any
from urllib.parse import urlsplit

from proxy import config
from proxy.config import clouds
from proxy.config.clouds import Cloud
from proxy.core.policy.routes import Route
from proxy.errors import UserError

_COMMAND_KEY = "THINK_PROXY_COMMAND_KEY"

FLAGS = {
    "host": ("H", "address to listen on (default 127.0.0.1)"),
    "port": ("P", "port to listen on (default 8787; 0 picks a free one)"),
    "upstream": ("URL", "the Messages API server (default https://api.anthropic.com)"),
    "platform": (
        "NAME",
        f"the upstream's cloud, if its host doesn't say: {', '.join(clouds.CLOUDS)}",
    ),
    "auth": ("WHO", "caller (pass on the caller's key; the default) or aws (the proxy signs)"),
    "aws_region": ("R", "the region to sign for, if the upstream's host doesn't say"),
    "config": ("F", "a TOML config file"),
    "think": ("MODE", "on (pick by model; the default), tool, native or off"),
    "policy": ("NAME", "the default policy (default general)"),
    "policies": ("DIR", "a folder of your own policies"),
    "guards": ("FILE", "rules that calls and replies must pass before your app gets them"),
    "owner": ("WHO", "whose thoughts a request gets back: credential, route or header:NAME"),
    "state_dir": ("DIR", "where the log and the store live (default ~/.local/state/think-proxy)"),
    "store": ("URL", "sqlite:///PATH, redis://… or rediss://… (default: in the state directory)"),
    "workers": ("N", "worker processes (default 1)"),
    "admin_port": ("P", "port of the viewer and metrics (default: the proxy's port plus one)"),
}
#: Flags that take no value. `--no-NAME` turns off what the config file turns on.
SWITCHES = {
    "cache": "add prompt-cache markers where they pay (default: for Claude models)",
    "log_content": "also log what users, tools and the model said",
}


def add(parser: ArgumentParser, *names: str) -> None:
    """Add the named flags, or all of them. `--config` always comes along."""
    for name, (metavar, text) in FLAGS.items():
        if not names or name in names or name == "config":
            parser.add_argument("--" + name.replace("_", "-"), metavar=metavar, help=text)
    for name, text in SWITCHES.items():
        if not names or name in names:
            flag = "--" + name.replace("_", "-")
            parser.add_argument(flag, action=BooleanOptionalAction, help=text)


def load(args: Namespace) -> config.Config:
    return config.load(_given(args))


def add_state_dirs(parser: ArgumentParser) -> None:
    """For a command that reads several replicas' logs together. `load_each` goes with it."""
    text = FLAGS["state_dir"][1] + "; repeat it for each replica"
    parser.add_argument("--state-dir", metavar="DIR", action="append", help=text)
    add(parser, "config")


def load_each(args: Namespace) -> list[config.Config]:
    """The config, once for each state directory."""
    found: dict[object, config.Config] = {}
    for folder in args.state_dir or [None]:
        loaded = config.load(_given(args) | {"state_dir": folder})
        if folder and not loaded.state_dir.is_dir():
            raise UserError(f"{folder}: there is no such state directory. See --state-dir.")
        found.setdefault(loaded.state_dir.resolve(), loaded)
    return list(found.values())


def load_for_command(args: Namespace) -> config.Config:
    """For a private proxy. A route that signs gets a proxy key, made here for the command."""
    loaded = config.load(_given(args) | {"command_key_env": _COMMAND_KEY})
    if any(route.auth == "aws" for route in loaded.routes.values()):
        os.environ[_COMMAND_KEY] = secrets.token_hex(24)
    return loaded


def _given(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name, None) for name in (*FLAGS, *SWITCHES)}


def client_environment(base_url: str, route: Route | None = None) -> dict[str, str]:
    """This process's variables, for a command that is to reach `route` on the proxy directly."""
    environment = dict(os.environ)
    if key := environment.pop(_COMMAND_KEY, None):
        # In the URL it suits every client. boto3 refuses to send a bearer token over plain HTTP.
        base_url += f"/proxy-key/{key}"
    environment["ANTHROPIC_BASE_URL"] = base_url
    if route:
        for cloud in _clouds_behind(route):
            environment |= dict.fromkeys(cloud.url_variables, base_url + _base_path(cloud, route))
            if cloud is clouds.FOUNDRY:  # its client refuses a resource beside a base URL
                environment.pop("ANTHROPIC_FOUNDRY_RESOURCE", None)
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        bypass = environment.get("no_proxy") or environment.get("NO_PROXY")
        bypass = ",".join(filter(None, [bypass, urlsplit(base_url).hostname]))
        environment |= {"no_proxy": bypass, "NO_PROXY": bypass}
    return environment


def _base_path(cloud: Cloud, route: Route) -> str:
    """Without its prefix, such a cloud's request looks like Anthropic's and could be sent there.

    An upstream with a path of its own, as a gateway's, may not know the prefix.
    """
    path = urlsplit(route.upstream).path
    if cloud in (clouds.MANTLE, clouds.FOUNDRY) and (not path or path.endswith(cloud.prefix)):
        return cloud.prefix
    return ""


def bypass_warnings(route: Route) -> list[str]:
    """A line for each cloud that the command is set to use, and would reach without the proxy.

    Raises `UserError` instead if the route has guards, since those calls would go unjudged.
    """
    problems = [
        f"{cloud.switch} is set, but the upstream is not known to be {cloud.title}, so those "
        f"calls will not pass the proxy. Set --upstream, or --platform {cloud.name}."
        for cloud in clouds.CLOUDS.values()
        if os.environ.get(cloud.switch, "").lower() not in ("", "0", "false")
        and cloud not in _clouds_behind(route)
    ]
    if problems and route.guards:
        raise UserError(f"the guards would do nothing. {problems[0]}")
    return [f"warning: {problem}" for problem in problems]


def _clouds_behind(route: Route) -> tuple[Cloud, ...]:
    """Only these clouds' clients may be pointed at the route, since they bring credentials."""
    if cloud := clouds.cloud_of(route):
        return (cloud,)
    return (clouds.BEDROCK, clouds.MANTLE) if route.auth == "aws" else ()
