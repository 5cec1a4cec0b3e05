"""Settings: flags beat `THINK_PROXY_*` variables, which beat the TOML file."""

from proxy.config.load import load
from proxy.config.schema import Config

__all__ = ["Config", "load"]
