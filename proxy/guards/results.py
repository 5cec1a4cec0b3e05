"""Read a tool's result as frameworks really send it, and see whether it reports a failure."""

import ast
import json
import re
from datetime import UTC, date, datetime, timedelta, timezone
from typing import Any

from proxy.core.wire.codec import loads
from proxy.guards.unknown import Unknown

#: How data begins. Text that begins so and does not parse is damaged, not prose.
_DATA = re.compile(r"""\{\s*(["'\d]|\Z)|\[\s*([\[{"']|\Z)|\[\s*-?[\d.]+\s*,|\w+=['"]""")
#: What Claude Code leaves where it has shortened a result, and a note such as `[cleared]` alone.
_REMOVED = re.compile(
    r"^(\[Old tool result content cleared\]|\[OUTPUT TRUNCATED|<(persisted|truncated)-output>"
    r"|Error: result \(.{1,40}\) exceeds maximum allowed)"
    r"|(?i:\A\[[^\]]{0,60}\b(cleared|removed|omitted|pruned|truncated|left out)\b[^\]]*\]\Z)",
    re.MULTILINE,
)
#: Claude Code's words for an empty result.
_NO_OUTPUT = re.compile(r"\(\S+ completed with no output\)")
_FAILURE = re.compile(
    r"""
    ([\w.]*(error|exception)|failed|failure)\s*:
    | (?-i:\w+(Error|Exception))\(                   # the Python SDK's tool runner
    | (MCP\ )?error\ (executing|invoking|calling|running|-?\d+:)  # MCP servers, LangChain
    | Traceback\ \(most\ recent | <tool_use_error>
    | Tool\ (call\ )?execution\ (was\ )?(denied|failed)           # Vercel
    | The\ tool\ call\ was\ denied | Tool\ not\ executed          # Pydantic AI
    | User\ rejected\ the\ tool\ call | Tool\ '\S+'\ failed\ after  # LangChain
    | Tool\ call\ limit\ exceeded
    | The\ user\ doesn't\ want\ to\ (proceed|take)                # Claude Code
    | Permission\ to\ use\ .{1,200}\ denied | Claude\ requested\ permissions
    | Invalid\ (input|arguments)\ for\ tool | Input\ validation\ error | Unknown\ tool
    """,
    re.IGNORECASE | re.VERBOSE,
)
#: How Pydantic AI ends a tool's request to try again.
_RETRY = "Fix the errors and try again."
#: Nobody knows how far the call got, or the words may be about an error and not report one.
_DOUBTFUL = re.compile(
    r"The tool call was interrupted|\[Request interrupted by user"
    r"|\W{0,3}(an |\d+ validation )?error\b",
    re.IGNORECASE,
)
_TELLING = frozenset(["iserror", "is_error", "error", "errors", "ok", "success", "status", "type"])
#: The fields of an object that is nothing but an error.
_OF_AN_ERROR = re.compile("errors?|(status_)?code|status|message|details?|reason|type|ok|success")
#: Each may be the status of the call, or of the payment or job that it has looked up.
_DOUBTFUL_STATUS = ("error", "failed", "failure", "denied", "running", "in_progress")
#: Orders have these too, so they count only in an object that says nothing else.
_BARE_STATUS = ("error", "pending", "queued")
#: Tools that write for a model often put their JSON in a Markdown code block.
_FENCED = re.compile(r"```(?:json)?\s*\n(.*)\n```", re.DOTALL | re.IGNORECASE)
_LINE_END = re.compile(r"[ \t\r]*(\n\s*|\Z)")
_PYTHON = re.compile(r"[\[{(]|[\w.]+\(|\w+=")
#: In a repr: a string, which stays as it is, an enum, an object with no repr of its own, or the gap
#: between a Pydantic model's fields.
_REPR_PART = re.compile(
    r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|<[\w.]+: (?P<enum>[^<>]*+)>"""
    r"|(?P<opaque><[^<>]*+>)|(?P<gap>(?<!,) (?=\w+=))"
)
#: Python's parser takes some hundred bytes of memory for each character.
_LONGEST_REPR = 300_000
_first_json = json.JSONDecoder().raw_decode


class Unreadable(Exception):
    """The result was data, and is damaged or gone."""


def read(parts: list[str]) -> tuple[list[Any], list[str]]:
    """Sort a result's text blocks into data and prose. Raises `Unreadable`."""
    data: list[Any] = []
    prose = []
    for part in parts:
        values, rest = _leading_data(part.strip())
        data += values
        if not rest or _NO_OUTPUT.fullmatch(rest):
            continue
        if _DATA.match(rest) or _REMOVED.search(rest):
            raise Unreadable
        prose.append(rest if values else part)
    if data and prose and not any(type(value) in (dict, list) for value in data):
        return [], parts  # a list of texts, of which some happen to be numbers
    return data, prose


def looks_failed(result: Any, prose: list[str]) -> bool | None:
    """Whether a result reports that its call failed. None if it may, or may be just a status."""
    if result is False or result == "False":  # it may be a check's way to say that it failed
        return None
    if isinstance(result, str):
        words = result.strip()
        if _FAILURE.match(words) or words.endswith(_RETRY):
            return True
        return None if _DOUBTFUL.match(words) or words[:20].lower() in _DOUBTFUL_STATUS else False
    if prose and any(_FAILURE.match(words.lstrip()) for words in prose):
        return None
    if type(result) is list and len(result) == 1 and type(result[0]) is dict:
        return None if looks_failed(result[0], []) else False
    if type(result) is not dict or _TELLING.isdisjoint(map(str.lower, result)):
        return False
    fields = {key.lower(): value for key, value in result.items()}
    if fields.get("iserror") is True or fields.get("is_error") is True:
        return True
    has_error = any(fields.get(key) for key in ("error", "errors"))
    is_bare = all(map(_OF_AN_ERROR.fullmatch, fields))
    if has_error and is_bare:
        return True
    if is_bare and any(fields.get(key) in _BARE_STATUS for key in ("status", "type")):
        return None
    says_no = any(fields.get(key) is False for key in ("ok", "success"))
    if has_error or says_no or str(fields.get("status")).lower() in _DOUBTFUL_STATUS:
        return None
    return False


def _leading_data(text: str) -> tuple[list[Any], str]:
    """The values that a block begins with, each on lines of its own, and the text after them."""
    fenced = _FENCED.fullmatch(text)
    try:
        return [loads(fenced[1] if fenced else text)], ""
    except (ValueError, RecursionError):
        pass
    values, at = [], 0
    while text.startswith(("{", "["), at):
        try:
            value, end = _first_json(text, at)
        except (ValueError, RecursionError):
            break
        line_end = _LINE_END.match(text, end)
        if not line_end:
            break
        values.append(value)
        at = line_end.end()
    if values or len(text) > _LONGEST_REPR or not _PYTHON.match(text):
        return values, text[at:]
    line, _, rest = text.partition("\n")
    try:
        value = _from_repr(line)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return [], text
    return ([value], rest.strip()) if type(value) in (dict, list) else ([], text)


def _from_repr(line: str) -> Any:
    """Python's way to print a value, which LangChain sends for what JSON can't hold."""
    source = _REPR_PART.sub(_as_python, line)
    if re.match(r"\w+=", source):
        source = f"Model({source})"
    return _literal(ast.parse(source, mode="eval").body)


def _as_python(part: re.Match[str]) -> str:
    if part["opaque"]:
        return "object()"
    return ", " if part["gap"] else part["enum"] or part[0]


def _literal(node: ast.expr | None) -> Any:
    """Nothing is run: the tree is only read."""
    match node:
        case ast.Dict(keys, values):
            return {str(_literal(k)): _literal(v) for k, v in zip(keys, values, strict=True)}
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_literal(item) for item in items]
        case ast.Call(function, arguments, keywords):
            name = ast.unparse(function).rpartition(".")[2]
            fields = {str(each.arg): _literal(each.value) for each in keywords}
            return _object(name, [_literal(each) for each in arguments], fields)
        case ast.Attribute(attr="utc" | "UTC") | ast.Name("UTC"):
            return UTC
        case ast.Constant(bytes()) | ast.Name("nan" | "inf"):
            return Unknown("a result has a Python value that JSON can't hold")
        case ast.Constant() | ast.UnaryOp():
            value = ast.literal_eval(node)
            if value is None or isinstance(value, str | int | float):
                return value
    raise ValueError("it is no literal")


def _object(name: str, arguments: list[Any], fields: dict[str, Any]) -> Any:
    """An object as it would be in JSON."""
    match name, arguments:
        case "Decimal", [str(digits)]:
            return int(digits) if digits.lstrip("-").isdigit() else float(digits)
        case "UUID", [str(text)]:
            return text
        case "date", _:
            return date(*arguments).isoformat()
        case "datetime", _ if not isinstance(fields.get("tzinfo"), Unknown):
            return datetime(*arguments, **fields).isoformat()
        case "timezone", [dict(offset), *_]:
            return timezone(timedelta(**offset))
        case "TzInfo", [int(seconds)]:  # Pydantic's
            return timezone(timedelta(seconds=seconds))
        case _, [] if fields and name != "ZoneInfo":
            return fields
    return Unknown(f"a result has a Python {name}, which can't be read")
