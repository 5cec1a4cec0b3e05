"""`think-proxy purge`: delete by conversation, user or age, from both the log and the store.

It reads everything twice: first to learn whose data the names lead to, and then to delete.
"""

import asyncio
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable
from functools import partial

from proxy.cli import options, process
from proxy.config import Config
from proxy.config.schema import SQLITE
from proxy.engine import aliases, purges
from proxy.errors import UserError
from proxy.log.erase import Take, erase, visit
from proxy.log.purge import Selection
from proxy.log.query import parse_moment
from proxy.store import ELSEWHERE, Store, StoreError, open_store
from proxy.store.interface import TracesRemain
from proxy.text import count, some_of


def configure(parser: ArgumentParser) -> None:
    def several(flag: str, metavar: str, text: str, dest: str) -> None:
        text += "; can be repeated"
        parser.add_argument(
            flag, action="append", default=[], dest=dest, metavar=metavar, help=text
        )

    add = parser.add_argument
    several("--conversation", "C", "its whole name, as your app gave it or as logged", "names")
    several("--user", "ID", "the metadata.user_id of its requests", "users")
    several("--owner", "WHO", "the value of the route's owner header, or as logged", "owners")
    add("--no-owner", action="store_true", help="what was written without an owner")
    add("--older-than", metavar="T", help="an age such as 30d, or a date or time")
    add("--dry-run", action="store_true", help="count what would go, and delete nothing")
    options.add(parser, "state_dir", "store")
    parser.set_defaults(refuses_repeats=True)


def main(args: Namespace) -> int:
    selection = _selection(args)
    config = options.load(args)
    if not config.state_dir.is_dir() and not config.store:
        raise UserError(f"{config.state_dir}: there is no such state directory. See --state-dir.")
    if config.store.startswith(SQLITE) and not os.path.exists(config.store.removeprefix(SQLITE)):
        raise UserError(f"{config.store}: there is no such store. See --store.")
    if not config.store and (config.state_dir / ELSEWHERE).exists():
        raise UserError(
            "nothing was deleted, because the proxy of this state directory has used a store of "
            "its own. Name that with --store or --config. If it is no longer in use, delete "
            f"{config.state_dir / ELSEWHERE}."
        )

    store_error = None
    if selection.needs_survey:
        visit(config.state_dir, selection.survey_line)
        store_error = _with_store(
            config, lambda store: store.backend.visit(selection.survey_record)
        )
        _check_one_owner(selection)

    announce_error = None if args.dry_run else _announce(config, selection)
    did = "Would delete" if args.dry_run else "Deleted"
    taken = (visit if args.dry_run else erase)(config.state_dir, selection.takes_line)
    print(f"{did} {count(taken[Take.LINE], 'line')} from the log.", flush=True)
    if taken[Take.REASON]:
        outcomes = count(taken[Take.REASON], "outcome")
        print(f"{did} the reason of {outcomes} that could be anyone's.", flush=True)
    store_error = store_error or _with_store(config, partial(_take, selection, args.dry_run))
    if store_error:
        undone = "read" if args.dry_run else "purged"
        raise UserError(f"the store was not {undone}: {store_error}. Run purge again.")
    print(f"{did} {count(selection.records_taken, 'record')} from the store.")
    _say_what_is_left(selection)
    if announce_error:
        problem = f"turns that are running were not told: {announce_error.strerror}"
        raise UserError(f"{problem}. Run purge again.")
    return 0


def _selection(args: Namespace) -> Selection:
    """An empty value is most likely a script's unset variable, and must not widen the purge."""
    if "" in (*args.names, *args.users, *args.owners, args.older_than):
        raise UserError("say what to delete: a flag was given an empty value.")
    if not (args.names or args.users or args.owners or args.older_than):
        raise UserError("say what to delete: --conversation, --user, --owner or --older-than.")
    owners = {*map(aliases.owner_given, args.owners), *[""] * args.no_owner}
    before = parse_moment(args.older_than).timestamp() if args.older_than else None
    return Selection(args.names, args.users, owners, before)


def _check_one_owner(selection: Selection) -> None:
    for what, owners in selection.owners_found.items():
        if len(owners) > 1 and not selection.owners:
            flags = [f"--owner {owner}" if owner else "--no-owner" for owner in sorted(owners)]
            raise UserError(
                f"nothing was deleted, because several owners have {what}. Add one or more of "
                f"{some_of(flags)}. --owner also takes the header's own value."
            )


def _announce(config: Config, selection: Selection) -> OSError | None:
    """A failure stops nothing, since a purge may be what makes room on a full disk."""
    try:
        if config.state_dir.is_dir():
            purges.announce(config.state_dir, selection.of_running_turns())
    except OSError as error:
        return error
    return None


async def _take(selection: Selection, dry_run: bool, store: Store) -> None:
    if dry_run:
        return await store.backend.visit(selection.takes_record)
    if marks := selection.marks():
        await store.put(marks)
    await store.backend.purge(selection.takes_record)


def _say_what_is_left(selection: Selection) -> None:
    if selection.owners and "" not in selection.owners:
        for what, owners in selection.owners_found.items():
            if "" in owners:
                process.say(f"kept what has no owner in {what}. To delete it, add --no-owner.")
    if selection.partly_kept:
        process.say(
            "kept the turns that had no metadata.user_id in this user's conversations: "
            f"{some_of(sorted(selection.partly_kept))}. To delete them, use --conversation."
        )


def _with_store(config: Config, work: Callable[[Store], Awaitable[object]]) -> StoreError | None:
    async def run() -> None:
        store = open_store(config)
        try:
            await work(store)
        finally:
            await store.backend.close()

    try:
        asyncio.run(run())
    except TracesRemain as traces:
        process.say(str(traces))
    except StoreError as error:
        return error
    return None
