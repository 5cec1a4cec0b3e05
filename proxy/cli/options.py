"""The flags that stand for settings, shared by the commands."""

from argparse import ArgumentParser, Namespace

from proxy import config

FLAGS = {
    "host": ("H", "address to listen on (default 127.0.0.1)"),
    "port": ("P", "port to listen on (default 8787; 0 picks a free one)"),
    "upstream": ("URL", "the Messages API server (default https://api.anthropic.com)"),
    "config": ("F", "a TOML config file"),
    "think": ("MODE", "on (pick by model; the default), tool, native or off"),
    "policy": ("NAME", "the default policy (default general)"),
    "policies": ("DIR", "a folder of your own policies"),
    "state_dir": ("DIR", "where the log and the store live (default ~/.local/state/think-proxy)"),
    "store": ("URL", "sqlite:///PATH, redis://… or rediss://… (default: in the state directory)"),
    "workers": ("N", "worker processes (default 1)"),
    "admin_port": ("P", "port of the viewer and metrics (default: the proxy's port plus one)"),
}


def add(parser: ArgumentParser, *names: str) -> None:
    """Add the named flags, or all of them. `--config` always comes along."""
    for name, (metavar, text) in FLAGS.items():
        if not names or name in names or name == "config":
            parser.add_argument("--" + name.replace("_", "-"), metavar=metavar, help=text)


def load(args: Namespace) -> config.Config:
    return config.load({name: getattr(args, name, None) for name in FLAGS})
