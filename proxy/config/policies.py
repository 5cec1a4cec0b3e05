"""Policy files, each `NAME.md`: finding them, following their edits, and warning of mistakes."""

import os
import re
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from proxy import text
from proxy.config.policy_text import NATIVE_LINE, parse
from proxy.core.policy.prompt import BARE, Policy
from proxy.core.wire.errors import choices
from proxy.errors import UserError

_PACKAGE = Path(__file__).parents[1]
BUNDLED = (
    _PACKAGE / "policies" if (_PACKAGE / "policies").is_dir() else _PACKAGE.parent / "policies"
)
#: Where new policies go if no folder is set. It is never read unasked, because the prompts that
#: go upstream must not depend on the directory in which the proxy was started.
DEFAULT_FOLDER = Path("policies")
NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*")

Stamp = tuple[int, int, int] | None

#: What people start from, in this release and earlier ones, as their copies outlive a release:
#: the digest of each native form, where it is from, and the digests of the prompts it came with.
_STARTING_POINTS = {
    "58256db8800c": ("airline", ["977f35f91ff6"]),
    "a28cf8d93461": ("airline", ["ce0b73ba6cd6"]),
    "c01f496ef542": ("coding", ["887de005c069", "f0441150ca54"]),
    "24b4c461f374": ("general", ["11b66f1f609a", "2832306bb581"]),
    "d4f1e0973342": ("retail", ["894bacdf657e", "554c9bf52cb2"]),
    "41155b781086": ("the skeleton", ["b8c1a822fc4f"]),
}


class UnknownPolicy(UserError):
    pass


def stamp(path: Path) -> Stamp:
    """Something that changes when the file or folder does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def read(path: Path) -> Policy:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot read the policy: {error.strerror}.") from None
    source = data.decode() if path.parent == BUNDLED else text.decode(data)
    return parse(path.stem.lower(), source, str(path))


def _files(folder: Path) -> dict[str, Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: cannot list the policies: {error.strerror}.") from None
    return {
        name: path
        for path in paths
        if path.suffix.lower() == ".md"
        and NAME.fullmatch(name := path.stem.lower())
        and name not in (BARE.name, "readme")
    }


def overlooked() -> list[str]:
    """The names of the policies in the default folder, for telling a user who has set none."""
    try:
        # In a clone of this project, that folder holds the bundled ones.
        return [] if DEFAULT_FOLDER.samefile(BUNDLED) else list(_files(DEFAULT_FOLDER))
    except (OSError, UserError):
        return []


class Policies:
    """The bundled policies and a user's folder, which wins. Edits apply from the next `get`.

    An edit that breaks a policy keeps its last good version, and is told to `warn` once.
    """

    def __init__(self, folder: Path | None, warn: Callable[[str], object] = lambda _: None) -> None:
        self.folder = folder
        self._warn = warn
        self._bundled = _files(BUNDLED)
        self._listed = stamp(folder) if folder else None
        self._paths = self._bundled | (_files(folder) if folder else {})
        self._loaded: dict[str, tuple[Stamp, Policy]] = {}
        #: Policies whose file is broken or gone, and whose last good version is in use.
        self.stale: set[str] = set()

    def paths(self) -> dict[str, Path]:
        if self.folder and (now := stamp(self.folder)) != self._listed:
            self._listed = now
            try:
                # A name stays once it is known: an editor may delete a file in order to save it.
                self._paths |= _files(self.folder)
            except UserError as error:
                self._warn(str(error))
        return self._paths

    def get(self, name: str) -> Policy:
        if name == BARE.name:
            return BARE
        if (path := self.paths().get(name)) is None:
            if not self.folder and name in overlooked():
                raise UnknownPolicy(
                    f"the policy {name!r} is in ./{DEFAULT_FOLDER}, which is not in use. "
                    f"Add --policies {DEFAULT_FOLDER}."
                )
            valid = choices(name[:80], [*self._paths, BARE.name])
            hint = "" if self.folder else " For your own, name their folder with --policies."
            raise UnknownPolicy(f"there is no policy {name[:80]!r}. {valid}{hint}")
        known = self._loaded.get(name)
        now = None if path is self._bundled.get(name) else stamp(path) or (0, 0, 0)
        if known and known[0] == now:
            return known[1]
        try:
            policy = read(path)
            self.stale.discard(name)
        except UserError as error:
            if not known:
                raise
            self._warn(f"{error} The last good version of the policy stays in use.")
            self.stale.add(name)
            policy = known[1]
        self._loaded[name] = (now, policy)
        return policy


def warnings(policies: Policies) -> list[str]:
    """One line for each. A policy that is broken is an error, and is left to the caller."""
    found = []
    for name, path in policies.paths().items():
        try:
            found += [f"{path}: {problem}" for problem in problems(policies.get(name))]
        except UserError:
            continue
    if policies.folder is None and (names := overlooked()):
        found.append(
            f"./{DEFAULT_FOLDER} is not in use, though it holds {', '.join(names)}. "
            f"Add --policies {DEFAULT_FOLDER}."
        )
    return found


def problems(policy: Policy) -> list[str]:
    """What is valid, but is unlikely to be what its author meant."""
    if policy.lacks_native_form:
        return [
            "it speaks of the think tool, so add `native`: a line "
            f"{NATIVE_LINE} and below it the checks alone."
        ]
    if known := _STARTING_POINTS.get(digest(policy.native or "")):
        source, prompts = known
        if digest(policy.prompt) not in prompts:
            return [
                f"its prompt was edited, but its native form is still that of {source}. Claude 5 "
                "and later get only the native form, so edit that too."
            ]
    return []


def digest(words: str) -> str:
    """The same however an editor has wrapped the lines."""
    return sha256(" ".join(words.split()).encode()).hexdigest()[:12]
