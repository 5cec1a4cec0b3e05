"""The folder of one comparison: what it has found, what it has spent and what it ran."""

import fcntl
import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import IO, Literal

import msgspec

from proxy.config import Config
from proxy.config.arms import ComparedArm
from proxy.core.policy.routes import Route
from proxy.core.wire.codec import Json
from proxy.errors import UserError
from proxy.guards.file import read as read_guards
from proxy.lab.compare.trial import Result, Spending, unpriced
from proxy.lab.score.results import RESULTS_VERSION
from proxy.text import decode

_private = partial(os.open, mode=0o600)
_LINE_START = b'{"v":%d,"task":' % RESULTS_VERSION
_ELSEWHERE = "Undo that to resume, or start afresh with another --out."

#: A `setup.json` that lacks one of these settings is from when it had this value.
_ADDED = {"cache": False, "hold_text": False, "owner": "credential"}
_OF_ROUTE = ("upstream", "only_with_tools", "max_rounds", "usage", "hold_text", "owner")


class _Spent(msgspec.Struct):
    spent: Spending
    v: Literal[1] = 1


def make_folder(path: Path) -> None:
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{path}: cannot make the folder: {error.strerror}. Change --out."
        ) from None


def write_whole(path: Path, data: bytes) -> None:
    """Whole or not at all."""
    new = path.with_name(f"{path.name}.new")
    with open(new, "wb", opener=_private) as file:
        file.write(data)
    os.replace(new, path)


@contextmanager
def opened(path: Path, command: str = "compare") -> Iterator["Folder"]:
    """One process at a time. The lock goes with the process, however that ends."""
    make_folder(path)
    with open(path / "results.jsonl", "a+b", opener=_private) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"{path}: another {command} is running here. Wait for it, or change --out."
            ) from None
        yield Folder(path, file)


class Folder:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self.policies = path / "policies-used"
        self.guards = path / "guards-used.toml"
        self._file = file
        self.results = self._read()
        #: Every token, also those of trials that were cut off and so have no result.
        self.spent = self._read_spent()

    @property
    def began_uncached(self) -> bool:
        """Whether trials that count ran without cache markers, so that the rest must too."""
        has_counted = any(result.success is not None for result in self.results)
        return has_counted and not (_ADDED | self._setup())["cache"]

    def adopt(self, setup: Json, arms: Sequence[ComparedArm]) -> None:
        """Refuse to add trials that would not be comparable with those that count already."""
        counted = [result for result in self.results if result.success is not None]
        before = self._setup() if counted else setup
        if (self.path / "setup.json").exists() and "command" not in self._setup():
            raise UserError(f"{self.path} has a setup.json that is not compare's. {_ELSEWHERE}")
        if (was := before.get("guards")) != setup.get("guards"):
            undo = f"use --guards {self.guards}" if was else "leave the guards out"
            raise UserError(
                f"{self.path} holds trials that ran with {'other' if was else 'no'} guards. "
                f"To resume, {undo}. Or start afresh with another --out."
            )
        if changed := _first_change(before, setup):
            raise UserError(f"{self.path} holds trials whose {changed}. {_ELSEWHERE}")
        versions = {result.arm: result.policy_version for result in counted}
        for arm in arms:
            if (was := versions.get(arm.name, arm.policy_version)) != arm.policy_version:
                raise UserError(
                    f"{self.path} holds trials of {arm.name} under policy version {was}, and the "
                    "policy has been edited since, by you or by an upgrade. To resume with the old "
                    f"one, use --policies {self.policies}. Or start afresh with another --out. To "
                    "compare the two versions, save the new one under another name."
                )
        self.write("setup.json", json.dumps(setup, indent=2).encode())

    def freeze(self, policies: Mapping[str, bytes]) -> None:
        """Copy the policies, so that an edit during the run can't change an arm half-way."""
        self.policies.mkdir(0o700, exist_ok=True)
        for name, source in policies.items():
            write_whole(self.policies / f"{name}.md", source)

    def freeze_guards(self, route: Route) -> Route:
        """The same for the route's guards. Returns the route, with the copy as its guards."""
        if not route.guards:
            return route
        write_whole(self.guards, Path(route.guards).read_bytes())
        return replace(route, guards=str(self.guards))

    def add(self, result: Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self.results.append(result)

    def spend(self, more: Spending) -> None:
        self.spent += more
        with suppress(OSError):  # the results still hold nearly all of it
            self.write("spent.json", msgspec.json.encode(_Spent(self.spent)))

    def create(self, name: str) -> IO[bytes]:
        (self.path / name).parent.mkdir(0o700, exist_ok=True)
        return open(self.path / name, "wb", opener=_private)

    def write(self, name: str, data: bytes) -> None:
        write_whole(self.path / name, data)

    def _read_spent(self) -> Spending:
        spent = sum((result.spending for result in self.results), Spending())
        with suppress(OSError, ValueError):
            kept = msgspec.json.decode((self.path / "spent.json").read_bytes(), type=_Spent).spent
            spent = kept if kept.tokens >= spent.tokens else spent
        with suppress(OSError, ValueError):  # an older folder may have only this file
            if (more := int((self.path / "tokens-spent.txt").read_bytes()) - spent.tokens) > 0:
                spent += unpriced(more)
        return spent

    def _setup(self) -> Json:
        path = self.path / "setup.json"
        try:
            return msgspec.json.decode(decode(path.read_bytes()), type=Json)
        except (OSError, msgspec.DecodeError):
            raise UserError(
                f"{path} is missing or damaged, so nothing says how the results beside it were "
                "made. Put it back, or change --out."
            ) from None

    def _read(self) -> list[Result]:
        """A last line that a crash cut short is removed, and its trial runs again."""
        self._file.seek(0)
        data = self._file.read()
        tail = data[data.rfind(b"\n") + 1 :]
        whole = data.removesuffix(tail) if _is_torn(tail) else data
        lines = enumerate(decode(whole).split("\n"), 1)
        results = [self._parse(line, number) for number, line in lines if line.strip()]
        if whole != data:
            self._file.truncate(len(whole))
        elif tail:
            self._file.write(b"\n")
        return results

    def _parse(self, line: str, number: int) -> Result:
        where = f"{self.path / 'results.jsonl'}, line {number}"
        try:
            result = msgspec.json.decode(line, type=Result)
        except msgspec.DecodeError as error:
            raise UserError(
                f"{where}: not a result of compare ({error}). Remove the line, or change --out."
            ) from None
        if result.v > RESULTS_VERSION:
            raise UserError(f"{where}: a later release wrote this. Upgrade think-proxy.")
        return result


def _is_torn(tail: bytes) -> bool:
    try:
        json.loads(tail)
    except ValueError:
        return _LINE_START.startswith(tail[: len(_LINE_START)])
    return False


def setup_of(command: Sequence[str], timeout: int, route: Route, config: Config) -> Json:
    """The settings that change what a trial does, and so must stay the same in a resumed run."""
    return {
        "command": list(command),
        "timeout": timeout,
        **{key: getattr(route, key) for key in _OF_ROUTE},
        "cache": route.cache is not False,
        "model_table": [[glob, asdict(model)] for glob, model in config.model_table],
        "guards": _version_of_guards(Path(route.guards)) if route.guards else None,
    }


def _version_of_guards(path: Path) -> str:
    """It goes by the rules, so a comment or a move of the file changes nothing."""
    read_guards(path)  # for its errors
    rules = tomllib.loads(decode(path.read_bytes()))
    return sha256(json.dumps(rules).encode()).hexdigest()[:12]


def _first_change(before: Json, now: Json) -> str:
    """The first difference, in words, or nothing. What was never recorded is taken on trust."""
    before = _ADDED | before
    for key, value in now.items():
        if before.get(key, value) != value:
            return f"{key} was {json.dumps(before[key])}, and now it is {json.dumps(value)}"
    return ""
