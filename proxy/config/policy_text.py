"""The text of a policy file: reading a `Policy` from it, and writing one as it.

    +++
    check_before = ["refund_*"]
    +++
    The prompt. <!-- unsent: a comment, which the model never gets -->

    +++ native +++
    The prompt for native mode.

Both markers are unusual on purpose. Any other heading or comment is part of the prompt, and taking
it out would change the versions that logs and results already hold.
"""

import json
import re
import tomllib
from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct

from proxy.config import typed
from proxy.core.policy.prompt import BARE, Policy
from proxy.errors import UserError
from proxy.text import printable

NATIVE_LINE = "+++ native +++"

_FRONT = re.compile(r"\s*\+\+\+[ \t]*\n(.*?)^\+\+\+[ \t]*$", re.DOTALL | re.MULTILINE)
_SPACES = r"[^\S\n]*"  # of any kind: text that was pasted may hold no-break spaces
_NATIVE = re.compile(rf"(?im)^{_SPACES}\+\+\+{_SPACES}native{_SPACES}\+\+\+{_SPACES}$")
_COMMENT_START = re.compile(r"<!--\s*unsent:", re.I)
#: What looks like a setting outside the front matter. Only `check_before` is no ordinary word, so
#: the rest count only in a block: any key in one that opens the text, and ours in a later one.
_STRAY_SETTINGS = (
    re.compile(r"""(?im)^[ \t{"']*(check[_-]?before)[ \t"']*[=:]"""),
    re.compile(
        r"""\A-{3,}[ \t]*\n(?:[ \t]*(?:#.*)?\n)*[ \t{"']*([\w-]+)[ \t"']*[=:]"""
        r"(?=(?s:.*)\n---)"
    ),
    re.compile(
        r"(?im)^(---|\+\+\+)[ \t]*\n(?:\w.*\n){0,20}?(summary|description|native)[ \t]*[=:]"
        r"(?=.*\n(?:.+\n){0,20}?\1)"
    ),
)
#: It has nothing that gives away a list in one text, a regular expression or a shell's pattern.
_Glob = Annotated[str, Meta(pattern=r"^(?!.*\.[*?])[^\s,\\^$|+(){}]+$")]
_GOOD_GLOBS = (
    'Use a list of tool names or globs, such as ["cancel_*", "book_flight"]. '
    "A glob is no regular expression: only *, ? and [...] are special."
)


class _FrontMatter(Struct):
    summary: str = ""
    description: str = ""
    native: str | None = None
    check_before: Annotated[tuple[_Glob, ...], Meta(description=_GOOD_GLOBS)] = ()


def parse(name: str, source: str, where: str = "") -> Policy:
    """`where` names the text in errors, such as by its path."""
    try:
        return _parse(name, source)
    except ValueError as error:
        raise UserError(f"{where or name}: {error}") from None


def write(policy: Policy, comment: str = "") -> str:
    """Text that `parse` reads as this policy, with `comment` at the top of its front matter."""
    front = [f"# {printable(line)}".rstrip() for line in comment.splitlines()]
    if policy.summary:
        front.append(f"summary = {_quoted(policy.summary)}")
    if policy.description != BARE.description:
        front.append(f"description = {_quoted(policy.description)}")
    if policy.check_before:
        front.append(f"check_before = [{', '.join(map(_quoted, policy.check_before))}]")
    lines = ["+++", *front, "+++", policy.prompt]
    if policy.native is not None:
        lines += ["", NATIVE_LINE, policy.native]
    source = "\n".join(lines) + "\n"

    native = policy.native and policy.native.strip()
    meant = replace(policy, prompt=policy.prompt.strip(), native=native)
    found = parse(policy.name, source)
    if (found.prompt, found.native) != (meant.prompt, meant.native):
        raise UserError(f"{policy.name}: a prompt can't hold {NATIVE_LINE} or an unsent comment.")
    return source


def _quoted(text: str) -> str:
    """JSON's strings are TOML's too, except that TOML forbids a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _parse(name: str, source: str) -> Policy:
    front, body = _split_front_matter(source)
    prompt, *natives = (part.strip() for part in _NATIVE.split(_without_comments(body)))
    for part in (prompt, *natives):
        _refuse_stray_settings(part)
    if front.native is not None:
        natives.append(front.native)
    if len(natives) > 1:
        raise ValueError(
            f"the native form is given twice. Keep one {NATIVE_LINE} line or the key native."
        )
    if not prompt and not front.description:
        raise ValueError("the policy is empty. Write its prompt, or use the policy none.")
    return Policy(
        name,
        prompt,
        description=front.description or BARE.description,
        native=natives[0] if natives else None,
        summary=front.summary,
        check_before=front.check_before,
    )


def _refuse_stray_settings(prompt: str) -> None:
    for pattern in _STRAY_SETTINGS:
        if stray := pattern.search(prompt):
            key = stray.groups()[-1].lower().replace("-", "_")
            raise ValueError(
                f"{key} does nothing where it stands, and would go to the model as part of the "
                "prompt. Settings are TOML between two lines of +++, at the very top of the file."
            )


def _split_front_matter(source: str) -> tuple[_FrontMatter, str]:
    found = _FRONT.match(source)
    if not found:
        if source.lstrip().startswith("+++") and not _NATIVE.match(source.lstrip()):
            raise ValueError("the front matter never ends. Close it with a line of +++.")
        return _FrontMatter(), source
    try:
        # The blank lines keep the line numbers of errors true to the file.
        table = tomllib.loads("\n" * source.count("\n", 0, found.start(1)) + found[1])
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"front matter is not TOML: {error}. Quote text.") from None
    return typed.convert(table, _FrontMatter), source[found.end() :]


def _without_comments(body: str) -> str:
    kept, *commented = _COMMENT_START.split(body)
    for part in commented:
        _, end, after = part.partition("-->")
        if not end:
            raise ValueError("an unsent comment never ends. Close it with -->.")
        if not kept or kept.endswith("\n"):  # it has its lines to itself, so they go too
            after = after.lstrip(" \t").removeprefix("\n")
        if not kept or kept.endswith("\n\n"):
            after = after.lstrip("\n")
        kept += after
    return kept
