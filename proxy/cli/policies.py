"""`think-proxy policies`: list them, show one, or start one of your own."""

import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from proxy import config
from proxy.cli import options
from proxy.config.policies import DEFAULT_FOLDER, NAME, Policies, overlooked, problems, warnings
from proxy.core.policy.prompt import BARE
from proxy.errors import UserError
from proxy.lab.draft import MAX_TOKENS
from proxy.lab.draft.shape import SKELETON
from proxy.lab.draft.sources import read_sources
from proxy.text import printable

_ACTIONS = ("list", "show", "new", "draft")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        default="list",
        choices=_ACTIONS,
        help="`new` writes a skeleton to fill in; `draft` has your model write from your rules",
    )
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument("--from", dest="source", metavar="NAME", help="have `new` copy this policy")
    options.add(parser, "policies")
    draft = parser.add_argument_group("draft")
    draft.add_argument(
        "--rules", type=Path, metavar="FILE", help="Markdown, text, or a saved Messages request"
    )
    draft.add_argument("--tools", type=Path, metavar="FILE", help="your app's tools, as JSON")
    draft.add_argument("--model", metavar="M", help="the model that writes the draft")
    draft.add_argument(
        "--max-tokens",
        type=int,
        default=MAX_TOKENS,
        metavar="N",
        help="the most that it may write (default %(default)s)",
    )
    draft.add_argument("--route", metavar="R", help="whose upstream to ask (default: by model)")
    draft.add_argument("--upstream", metavar="URL", help=options.FLAGS["upstream"][1])


def main(args: Namespace) -> int:
    settings = options.load(args)
    if args.action != "list" and not args.name:
        raise UserError(f"name the policy: think-proxy policies {args.action} NAME")
    if args.action != "draft" and (args.rules or args.tools or args.model):
        raise UserError("--rules, --tools and --model go with `think-proxy policies draft`.")
    if args.action == "draft":
        text = _draft(settings, args)
    elif args.action == "new":
        text = _new(settings, args.name.lower(), args.source)
    elif args.action == "show":
        text = _show(Policies(settings.policies), args.name.lower())
    else:
        policies = Policies(settings.policies)
        text = _list(policies)
        _warn(warnings(policies))
    print(printable(text))
    return 0


def _warn(lines: list[str]) -> None:
    for line in lines:
        print(printable(f"warning: {line}"), file=sys.stderr)


def _list(policies: Policies) -> str:
    names = [*sorted(policies.paths()), BARE.name]
    width, lines = max(map(len, names)), []
    for name in names:
        try:
            policy = policies.get(name)
            lines.append(f"{name:{width}}  {policy.version}  {policy.summary}".rstrip())
        except UserError as error:
            lines.append(f"{name:{width}}  broken: {error}")
    return "\n".join(lines)


def _show(policies: Policies, name: str) -> str:
    policy = policies.get(name)
    _warn(problems(policy))
    if policies.folder is None and name in overlooked():
        _warn([f"this is the bundled {name}. For yours, add --policies {DEFAULT_FOLDER}."])
    sections = {
        "tool description": policy.description,
        "prompt": policy.prompt,
        "prompt in native mode": "(the same)" if policy.native is None else policy.native,
    }
    if policy.check_before:
        sections["check before"] = ", ".join(policy.check_before)
    body = "".join(f"\n\n--- {title} ---\n{text}" for title, text in sections.items())
    return f"{name}, version {policy.version}{body}"


def _new(settings: config.Config, name: str, source: str | None) -> str:
    path = _free_path(settings, name)
    if source is None:
        content, what = SKELETON.encode(), "a skeleton"
    else:
        source = source.lower()
        known = Policies(path.parent if path.parent.is_dir() else None)
        if known.get(source) is BARE:
            raise UserError("--from: none has no file to copy. Name another policy.")
        content, what = known.paths()[source].read_bytes(), f"a copy of {source}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
    return f"Wrote {path}, {what}. Edit its prompt and its native form, then run:\n{_use(path)}"


def _draft(settings: config.Config, args: Namespace) -> str:
    # These import the SDK, which takes a second that the other actions need not wait.
    from proxy.lab.draft.author import Author, NoKey
    from proxy.lab.draft.write import billed, draft

    if not args.rules or not args.model:
        raise UserError("draft needs --rules FILE and --model M.")
    if args.source:
        raise UserError("--from goes with `think-proxy policies new`.")
    if args.max_tokens < 1:
        raise UserError("--max-tokens: use a whole number above 0.")
    # Whatever can fail for free does so before the model is asked.
    path = _free_path(settings, args.name.lower())
    sources = read_sources(args.rules, args.tools)
    try:
        author = Author(settings, args.model, args.route)
    except NoKey as error:
        skeleton = f"`think-proxy policies new {path.stem}` gives a skeleton to fill in."
        raise UserError(f"{error} With no key, {skeleton}") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{path.parent}: cannot write there. Name another folder with --policies.")

    print(printable(f"Asking {args.model} at {author.route.upstream} ..."), file=sys.stderr)
    result = draft(author, sources, path, args.max_tokens)
    _warn([f"no tool is named {name}, so check_before omits it." for name in result.unknown_tools])
    none = "none" if sources.tools else "none, since no tools were given"
    return (
        f"Wrote {path}. {billed(result.answer)}\n"
        f"Held for a second look: {', '.join(result.policy.check_before) or none}.\n"
        f"A model wrote it, so review it against your rules. Then run:\n{_use(path)}"
    )


def _free_path(settings: config.Config, name: str) -> Path:
    if not NAME.fullmatch(name) or len(name) > 200 or name in (BARE.name, "readme"):
        raise UserError(f"{name!r} can't name a policy. Use letters, digits, '-', '_' and '.'.")
    folder = settings.policies or DEFAULT_FOLDER
    # A file's letter case does not count, so Refunds.MD takes the name refunds.
    for path in folder.iterdir() if folder.exists() else ():
        if path.name.lower() == f"{name}.md":
            raise UserError(f"{path} exists already. Edit it, or choose another name.")
    return folder / f"{name}.md"


def _use(path: Path) -> str:
    folder = f"--policies {shlex.quote(str(path.parent))}"
    return (
        f"  think-proxy policies show {path.stem} {folder}\n"
        f"  think-proxy check {folder}\n"
        f"  think-proxy serve {folder} --policy {path.stem}"
    )
