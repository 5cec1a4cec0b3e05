"""The config and the policies as they stand now. A broken edit leaves the last good ones."""

import os
from collections.abc import Callable
from dataclasses import replace

from proxy import config as configuration
from proxy.config import Config
from proxy.config.schema import START_KEYS
from proxy.core.errors import UserError
from proxy.core.routes import DEFAULT
from proxy.policy import Policies, UnknownPolicy, stamp
from proxy.server.upstream import tls_context

Report = Callable[[str], None]


def check_routes(config: Config, policies: Policies) -> None:
    """Raises `UserError` if a route names a policy, a file or a variable that is not there."""
    for route in config.routes.values():
        file = f"{config.file}: " if config.file else ""
        where = file if route.name == DEFAULT else f"{file}routes.{route.name}."
        try:
            policies.get(route.policy)
        except UnknownPolicy as error:
            raise UserError(f"{where}policy: {error}") from None
        try:
            tls_context(route)
        except OSError as error:
            reason = f"cannot use {route.ca_file}: {error.strerror}"
            raise UserError(f"{where}ca_file: {reason}. Name a PEM file.") from None
        for key in ("api_key_env", "proxy_key_env"):
            if (name := getattr(route, key)) and not os.environ.get(name, "").strip(", \n"):
                raise UserError(f"{where}{key}: the variable that it names is not set. Export it.")


class Settings:
    def __init__(self, config: Config, report: Report) -> None:
        self._report = report
        self._stamp = stamp(config.file) if config.file else None
        self.config = config
        self.policies = self._open_policies(config)
        #: The file has been broken since it was last read well.
        self.stale = False

    def refresh(self) -> Config:
        """Costs one `stat`, so it runs on every request."""
        file = self.config.file
        if file and (now := stamp(file)) != self._stamp:
            self._stamp = now
            try:
                if now and not now[1]:  # as it is for a moment while some editors save it
                    raise UserError(f"{file}: the file is empty.")
                self._adopt(configuration.load(self.config.flags))
                self.stale = False
            except UserError as error:
                self._report(f"{error} The last good config stays in use.")
                self.stale = True
        return self.config

    def _adopt(self, new: Config) -> None:
        policies = self.policies
        if new.policies != policies.folder:
            policies = self._open_policies(new)
        check_routes(new, policies)
        fixed = {key: getattr(self.config, key) for key in START_KEYS}
        waiting = [key for key, value in fixed.items() if getattr(new, key) != value]
        self.config, self.policies = replace(new, **fixed), policies
        later = f" A restart is needed for: {', '.join(waiting)}." if waiting else ""
        self._report(f"{new.file}: reloaded.{later}")

    def _open_policies(self, config: Config) -> Policies:
        policies = Policies(config.policies, self._report)
        check_routes(config, policies)
        for name in list(policies.paths()):  # so that each has a last good version
            try:
                policies.get(name)
            except UserError as error:
                self._report(str(error))
        return policies
