"""Read a guards file, refuse it if anything in it is wrong, and follow its edits."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from proxy import extras, text
from proxy.config.policies import Stamp, stamp
from proxy.config.typed import SECRET, Mistake, checked, convert, folded
from proxy.core.policy.guards import GIVE_UP, UNKNOWN_TOOL, Guard, Guards, HandOver
from proxy.core.turn.entry import CHECK_BEFORE
from proxy.core.wire.codec import dumps, loads
from proxy.errors import UserError

_Mode = Literal["enforce", "watch"]
_Seconds = Annotated[float, Meta(gt=0, le=600, description="Use a number above 0, up to 600.")]
_Rows = Annotated[
    list[dict[str, Any]], Meta(min_length=1, description="Begin each with [[guard]].")
]
_Let = Annotated[dict[str, Any], Meta(description="Write it as a section, [let].")]
_Say = Annotated[str, Meta(min_length=1, description="Write what the model is told at a stop.")]
_HookSeconds = Annotated[
    float, Meta(gt=0, le=3600, description="Use a number above 0, up to 3600.")
]
_Url = Annotated[
    str,
    SECRET,
    Meta(
        pattern=r"^https?://[^\s/?#@:][^\s/?#@]*([/?]\S*)?$",
        description="Use an http:// or https:// URL with no password. A key goes in hook_key_env.",
    ),
]
_Variable = Annotated[
    str, SECRET, Meta(pattern=r"^[A-Za-z_]\w*$", description="Name the variable that has the key.")
]
_Table = Annotated[
    dict[str, Any], Meta(description='Write it as { tool = "transfer", input = { why = "…" } }.')
]


class _HandOver(Struct):
    tool: Annotated[str, Meta(pattern=r"^[\w.-]+$", description="Give one tool's exact name.")]
    input: _Table = {}


class _File(Struct):
    guard: _Rows
    let: _Let = {}
    mode: _Mode = "enforce"
    give_up: str = ""
    failed: str = ""
    hand_over: _Table | None = None
    ask_seconds: _Seconds = 30
    federated_tokens: bool = False
    hook_key_env: _Variable = ""
    hook_seconds: _HookSeconds = 30


class _Row(Struct):
    name: str
    say: _Say
    on: Literal["call", "reply"] = "call"
    tools: tuple[str, ...] = ()
    when: str = ""
    require: str = ""
    ask: str = ""
    model: str = ""
    hook: _Url = ""
    hook_key_env: _Variable = ""
    hook_seconds: _HookSeconds | None = None
    mode: _Mode | None = None


#: TOML gives a line to the section above it, so these are easily put in the wrong one.
_SETTINGS = set(_File.__struct_fields__) - {"guard", "let"}
_GUARD_START = re.compile(r"^[ \t]*\[\[[ \t]*guard[ \t]*\]\]", re.IGNORECASE | re.MULTILINE)
#: What no tool's name has, and what gives a regular expression away.
_NO_GLOB = re.compile(r"[\s,^$|\\()+{}]|(^|[_-])\.\*|^$")


def read(path: Path) -> Guards:
    """Raises `UserError`, which names the line and the guard."""
    try:
        return parse(text.decode(path.read_bytes()), str(path))
    except OSError as error:
        raise UserError(f"{path}: cannot read the guards: {error.strerror}.") from None


def parse(source: str, where: str = "guards") -> Guards:
    try:
        table = tomllib.loads(source)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{where}: not valid TOML: {error}.") from None
    starts = [found.start() for found in _GUARD_START.finditer(source)]
    start, title = 0, ""  # of the part that is being read
    try:
        file = convert(table, _File)
        guards = _settings(file)
        for number, row in enumerate(file.guard):
            start = starts[number] if number < len(starts) else 0
            name = next((value for key, value in row.items() if key.lower() == "name"), "")
            title = f"guard {name or number + 1}: "
            guards = replace(guards, each=(*guards.each, _guard(row, file, guards)))
    except Mistake as mistake:
        line = _line_of(mistake.key, source, start)
        raise UserError(f"{where}, line {line}: {title}{mistake}") from None
    return guards


class GuardFiles:
    """Edits apply from the next `get`. A broken one keeps the last good version, and warns once."""

    def __init__(self, warn: Callable[[str], None] = lambda _: None) -> None:
        self._warn = warn
        self._loaded: dict[str, tuple[Stamp, Guards]] = {}
        #: The files whose last good version is in use.
        self.stale: set[str] = set()

    def get(self, path: str) -> Guards:
        known, now = self._loaded.get(path), stamp(Path(path))
        if known and known[0] == now:
            return known[1]
        try:
            guards = read(Path(path))
            _check_keys(path, guards)
            self.stale.discard(path)
        except UserError as error:
            if not known:
                raise
            self._warn(f"{error}\nThe last good guards stay in force.")
            self.stale.add(path)
            guards = known[1]
        self._loaded[path] = now, guards
        return guards


def _settings(file: _File) -> Guards:
    """The file without its guards."""
    if file.failed:
        _check("failed", file.failed, (), on="failed")
    return Guards(
        each=(),
        let=_let(file.let),
        give_up=file.give_up or GIVE_UP,
        ask_seconds=file.ask_seconds,
        federated_tokens=file.federated_tokens,
        failed=file.failed,
        hand_over=None if file.hand_over is None else _hand_over(file.hand_over),
    )


def _hand_over(table: dict[str, Any]) -> HandOver:
    try:
        call = convert(table, _HandOver)
    except Mistake as mistake:
        raise Mistake("hand_over", str(mistake)) from None
    return HandOver(call.tool, loads(dumps(call.input)))  # TOML has dates, and JSON has not


def _guard(table: dict[str, Any], file: _File, so_far: Guards) -> Guard:
    for key in folded(table):
        if key in _SETTINGS and key not in _Row.__struct_fields__:
            raise Mistake(key, "move it to the top of the file.")
    row = convert(table, _Row)
    name = unicodedata.normalize("NFC", row.name)  # An accent that is saved apart is no letter.
    if not re.fullmatch(r"\w[\w .-]{0,79}", name):
        fix = 'use 1 to 80 letters, digits, spaces, dots or dashes, as in "original-card".'
        raise Mistake("name", fix)
    if name in (UNKNOWN_TOOL, CHECK_BEFORE, *(earlier.name for earlier in so_far.each)):
        raise Mistake("name", "another guard has it too. Choose another.")
    _check_tools(row)
    _check_kind(row)
    for key, source in (("when", row.when), ("require", row.require)):
        if source:
            _check(key, source, so_far.let, row.on)
    return Guard(
        name=name,
        on=row.on,
        tools=row.tools,
        when=row.when,
        say=row.say,
        enforced=(row.mode or file.mode) == "enforce",
        require=row.require,
        ask=row.ask,
        model=row.model,
        hook=row.hook,
        hook_key_env=(row.hook_key_env or file.hook_key_env) if row.hook else "",
        hook_seconds=row.hook_seconds or file.hook_seconds,
    )


def _check_tools(row: _Row) -> None:
    if row.on == "reply" and row.tools:
        raise Mistake("tools", "a guard on the reply covers no calls. For both, write two guards.")
    if row.on == "call" and not row.tools:
        raise Mistake("tools", 'list the tools that it covers, such as ["refund_*", "cancel"].')
    for glob in filter(_NO_GLOB.search, row.tools):
        fix = 'Give each name its own quotes, and write * for any text, as in "refund_*".'
        raise Mistake("tools", f"{glob!r} is no tool's name and no glob. {fix}")


def _check_kind(row: _Row) -> None:
    if len([each for each in (row.require, row.ask, row.hook) if each]) != 1:
        raise Mistake("require", "give it one of require, ask and hook. For two, write two guards.")
    if row.model and not row.ask:
        raise Mistake("model", "only a guard with ask has a model. Remove it.")
    for key in ("hook_key_env", "hook_seconds"):
        if getattr(row, key) and not row.hook:
            raise Mistake(key, "this guard has no hook. Move it to one that has.")


def _check_keys(path: str, guards: Guards) -> None:
    """Only a proxy that serves needs the hooks' keys."""
    for guard in guards.each:
        if guard.hook_key_env and not os.environ.get(guard.hook_key_env, "").strip():
            fix = "the variable that it names is not set. Export it."
            raise UserError(f"{path}: guard {guard.name}: hook_key_env: {fix}")


def _let(table: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    let: tuple[tuple[str, str], ...] = ()
    for name, value in table.items():
        if name in _SETTINGS:
            raise Mistake(name, "move it to the top of the file, above [let], or rename it.")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise Mistake(name, "a name in [let] has only letters, digits and _.")
        [source] = checked({name: value}, {name.lower(): str}).values()
        _check(name, source, let, on="let")
        let += ((name, source),)
    return let


def _check(key: str, source: str, let: tuple[tuple[str, str], ...], on: str) -> None:
    try:
        from proxy.guards import expressions
    except ImportError:
        raise Mistake(key, f"expressions need the guards extra. {extras.hint('guards')}") from None
    if key in expressions.VARIABLES:
        raise Mistake(key, "every expression has this name already. Choose another.")
    try:
        expressions.check(source, let, must_be_bool=on != "let", on=on)
    except expressions.BadExpression as error:
        raise Mistake(key, str(error)) from None


def _line_of(key: str, source: str, start: int) -> int:
    """Where the key is set, in the guard that begins at `start`. If it is not, where that is."""
    following = _GUARD_START.search(source, start + 1) if start else None
    spelling = re.escape(key).replace("_", "[_-]")
    setting = re.compile(rf"""^[ \t]*["']?{spelling}["']?[ \t]*=""", re.I | re.MULTILINE)
    found = setting.search(source, start, following.start() if following else len(source))
    return source.count("\n", 0, found.start() if found else start) + 1
