"""No command drops a repeated flag in silence."""

import argparse
from importlib import import_module

import pytest

from proxy import cli


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_flag_keeps_all_its_values_or_says_that_it_does_not(command, capsys):
    parser = cli._Parser()
    import_module(f"proxy.cli.{command}").configure(parser)
    for action in parser._actions:
        if isinstance(action, argparse.BooleanOptionalAction):
            uses = [(None, flag) for flag in action.option_strings]
        elif action.option_strings and action.nargs != 0:
            uses = [(value, action.option_strings[0]) for value in (["1"], ["2"])]
        else:
            continue
        namespace = argparse.Namespace()
        try:
            for value, flag in uses:
                action(parser, namespace, value, flag)
        except SystemExit as refusal:
            assert command in ("purge", "backtest") or flag in ("--guards", "--config")
            assert refusal.code == 2
        if getattr(namespace, action.dest) not in ([["1"], ["2"]], ["1", "2"]):
            assert action.option_strings[0] in capsys.readouterr().err


def test_the_last_value_still_counts_and_an_equal_one_is_no_news(tmp_path, capsys):
    first, last = str(tmp_path / "first"), str(tmp_path / "last")
    assert cli.main(["tail", "--state-dir", first, "--state", last, "-n", "1", "-n", "1"]) == 0
    warning, result = capsys.readouterr().err.splitlines()
    assert "--state-dir was given more than once" in warning and last in result
