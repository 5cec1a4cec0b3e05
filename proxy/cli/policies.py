"""`think-proxy policies`: list them, show one, or start one of your own."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from proxy import config
from proxy.cli import options
from proxy.config.policies import NAME, Policies
from proxy.core.policy.prompt import BARE
from proxy.errors import UserError
from proxy.text import printable


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="list", choices=("list", "show", "new"))
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument(
        "--from", dest="source", default="general", metavar="NAME", help="what `new` copies"
    )
    options.add(parser, "policies")


def main(args: Namespace) -> int:
    settings = options.load(args)
    if args.action != "list" and not args.name:
        raise UserError(f"name the policy: think-proxy policies {args.action} NAME")
    if args.action == "new":
        text = _new(settings, args.name.lower(), args.source.lower())
    elif args.action == "show":
        text = _show(Policies(settings.policies), args.name.lower())
    else:
        text = _list(Policies(settings.policies))
    print(printable(text))
    return 0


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
    sections = {
        "tool description": policy.description,
        "prompt": policy.prompt,
        "prompt in native mode": "(the same)" if policy.native is None else policy.native,
    }
    body = "".join(f"\n\n--- {title} ---\n{text}" for title, text in sections.items())
    return f"{name}, version {policy.version}{body}"


def _new(settings: config.Config, name: str, source: str) -> str:
    if not NAME.fullmatch(name) or name in (BARE.name, "readme"):
        raise UserError(f"{name!r} can't name a policy. Use letters, digits, '-', '_' and '.'.")
    folder = settings.policies or Path("policies")
    known = Policies(folder if folder.is_dir() else None)
    if known.get(source) is BARE:
        raise UserError("--from: none has no file to copy. Name another policy.")
    path = known.paths().get(name, folder / f"{name}.md")
    if path.parent != folder:  # a bundled one, which the new file will stand in for
        path = folder / f"{name}.md"
    if path.exists():
        raise UserError(f"{path} exists already. Edit it, or choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(known.paths()[source].read_bytes())
    use = shlex.join(["think-proxy", "serve", "--policies", str(folder), "--policy", name])
    return f"Wrote {path}, a copy of {source}. Edit it, then run: {use}"
