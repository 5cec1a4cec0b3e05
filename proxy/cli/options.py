"""The flags that stand for settings, shared by the commands."""

import os
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from urllib.parse import urlsplit

from proxy import config

FLAGS = {
    "host": ("H", "address to listen on (default 127.0.0.1)"),
    "port": ("P", "port to listen on (default 8787; 0 picks a free one)"),
    "upstream": ("URL", "the Messages API server (default https://api.anthropic.com)"),
    "config": ("F", "a TOML config file"),
    "think": ("MODE", "on (pick by model; the default), tool, native or off"),
    "policy": ("NAME", "the default policy (default general)"),
    "policies": ("DIR", "a folder of your own policies"),
    "owner": ("WHO", "whose thoughts a request gets back: credential, route or header:NAME"),
    "state_dir": ("DIR", "where the log and the store live (default ~/.local/state/think-proxy)"),
    "store": ("URL", "sqlite:///PATH, redis://… or rediss://… (default: in the state directory)"),
    "workers": ("N", "worker processes (default 1)"),
    "admin_port": ("P", "port of the viewer and metrics (default: the proxy's port plus one)"),
}
#: Flags that take no value. `--no-NAME` turns off what the config file turns on.
SWITCHES = {
    "cache": "add prompt-cache markers to requests that have none",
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
    return config.load({name: getattr(args, name, None) for name in (*FLAGS, *SWITCHES)})


def client_environment(base_url: str) -> dict[str, str]:
    """This process's variables, for a command that is to reach the proxy directly."""
    environment = {**os.environ, "ANTHROPIC_BASE_URL": base_url}
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        bypass = environment.get("no_proxy") or environment.get("NO_PROXY")
        bypass = ",".join(filter(None, [bypass, urlsplit(base_url).hostname]))
        environment |= {"no_proxy": bypass, "NO_PROXY": bypass}
    return environment
