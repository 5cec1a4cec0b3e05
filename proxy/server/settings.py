"""The config and the policies as they stand now. A broken edit leaves the last good ones."""

import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

from proxy import config as configuration
from proxy import extras
from proxy.config import Config
from proxy.config.arms import parse_arm
from proxy.config.policies import Policies, Stamp, UnknownPolicy, stamp
from proxy.config.schema import START_KEYS
from proxy.core.policy.routes import DEFAULT, Route
from proxy.errors import UserError
from proxy.guards.file import GuardFiles

#: Tells the operator something, in one line.
Warn = Callable[[str], None]


def check_routes(config: Config, policies: Policies, guards: GuardFiles) -> None:
    """Raises `UserError` if a route names a policy, a file or a variable that is not there."""
    for route in config.routes.values():
        file = f"{config.file}: " if config.file else ""
        where = file if route.name == DEFAULT else f"{file}routes.{route.name}."
        try:
            policies.get(route.policy)
        except UnknownPolicy as error:
            raise UserError(f"{where}policy: {error}") from None
        if route.guards:
            guards.get(route.guards)
        for arm, _ in route.split:
            parse_arm(arm, policies, f"{where}split:")
        try:
            if route.ca_file:
                _check_ca_file(route.ca_file, stamp(Path(route.ca_file)))
        except OSError as error:
            reason = f"cannot use {route.ca_file}: {error.strerror}"
            raise UserError(f"{where}ca_file: {reason}. Name a PEM file.") from None
        for key in ("api_key_env", "proxy_key_env"):
            if (name := getattr(route, key)) and not os.environ.get(name, "").strip(", \n"):
                raise UserError(f"{where}{key}: the variable that it names is not set. Export it.")
        if route.auth == "aws":
            _check_signing(route, where)


@lru_cache(maxsize=1024)
def _check_ca_file(path: str, version: Stamp) -> None:
    """A bundle takes tens of milliseconds to read, and a refused edit is checked each second."""
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)


def _check_signing(route: Route, where: str) -> None:
    if not route.proxy_key_env:
        raise UserError(
            f"{where}auth: a route that signs with the proxy's AWS credentials must ask its "
            "callers for a key. Set proxy_key_env. Only `run` and `compare` make their own."
        )
    if not find_spec("botocore"):
        raise UserError(f"{where}auth: signing needs botocore. {extras.hint('aws')}")


class Settings:
    def __init__(self, config: Config, warn: Warn) -> None:
        self._warn = warn
        #: What `warn_once` has said.
        self.warned: list[str] = []
        self._stamp = stamp(config.file) if config.file else None
        self.config = config
        self.guards = GuardFiles(warn)
        self.policies = self._open_policies(config)
        #: What is wrong with the file, if its last good version is in use.
        self.stale = ""
        self._retry_at = 0.0

    def warn_once(self, message: str) -> bool:
        """For what would be the same for many requests. Returns whether this was the first time."""
        if is_new := message not in self.warned:
            self.warned.append(message)
            self._warn(message)
        return is_new

    def refresh(self) -> Config:
        """Costs one `stat`, so it runs on every request."""
        file = self.config.file
        if not file:
            return self.config
        # A refused edit may be waiting for another file, such as a new policy.
        if (now := stamp(file)) != self._stamp or (self.stale and monotonic() > self._retry_at):
            self._stamp, self._retry_at = now, monotonic() + 1
            try:
                if now and not now[1]:  # as it is for a moment while some editors save it
                    raise UserError(f"{file}: the file is empty.")
                self._adopt(configuration.load(self.config.flags))
                self.stale = ""
            except UserError as error:
                if self.stale != str(error):
                    self._warn(f"{error} The last good config stays in use.")
                self.stale = str(error)
        return self.config

    def refresh_all(self) -> None:
        """Take in every edit now, without waiting for a request that needs it."""
        for route in self.refresh().routes.values():
            if route.guards:
                self.guards.get(route.guards)
        for name in list(self.policies.paths()):
            with suppress(UserError):
                self.policies.get(name)

    def _adopt(self, new: Config) -> None:
        policies = self.policies
        if new.policies != policies.folder:
            policies = self._open_policies(new)
        check_routes(new, policies, self.guards)
        fixed = {key: getattr(self.config, key) for key in START_KEYS}
        waiting = [key for key, value in fixed.items() if getattr(new, key) != value]
        self.config, self.policies = replace(new, **fixed), policies
        later = f" A restart is needed for: {', '.join(waiting)}." if waiting else ""
        self._warn(f"{new.file}: reloaded.{later}")

    def _open_policies(self, config: Config) -> Policies:
        policies = Policies(config.policies, self._warn)
        check_routes(config, policies, self.guards)
        for name in list(policies.paths()):  # so that each has a last good version
            try:
                policies.get(name)
            except UserError as error:
                self._warn(str(error))
        return policies
