"""A run of `tune` at a terminal: real trials, the real model, progress and the verdict.

It stands apart from `tune.py` because it imports gepa and the SDK, which takes seconds.
"""

import shlex
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from proxy.cli import process, trials
from proxy.config import Config
from proxy.config.policies import DEFAULT_FOLDER, Policies, problems
from proxy.core.policy import routes
from proxy.lab.compare.folder import Folder, make_folder, opened, setup_of
from proxy.lab.compare.jobs import Job, Stopped
from proxy.lab.compare.runner import Heard, Runner, Terms
from proxy.lab.compare.summary import sum_up
from proxy.lab.compare.trial import Result
from proxy.lab.draft.author import Author
from proxy.lab.score.show import as_svg
from proxy.lab.tune.plan import TuningPlan
from proxy.lab.tune.proposal import keep_transcript
from proxy.lab.tune.run import (
    Tested,
    Tuning,
    free_names,
    policy_diff,
    verdict_in_words,
    write_winner,
)
from proxy.lab.tune.search import Outside, SearchResult
from proxy.prices import Prices
from proxy.text import count, one_line, printable


def run(plan: TuningPlan, terms: Terms, config: Config, out: Path, as_json: bool) -> int:
    # A route that lists the proposing model comes first, and then the one that the trials take.
    listed = routes.for_model(config.routes, plan.model).name != routes.DEFAULT
    author = Author(config, plan.model, "" if listed else terms.route.name)
    home = config.policies or DEFAULT_FOLDER
    process.make_state_dir(config)
    make_folder(out)
    with opened(out / "search", "tune") as searched, opened(out / "held-out", "tune") as held_out:
        terms = trials.as_begun(terms, searched)
        fixed = setup_of(terms.command, int(terms.timeout), terms.route, config)
        tuning = Tuning(plan, fixed, searched, held_out)
        terms = replace(terms, route=searched.freeze_guards(terms.route))
        process.say(
            f"tuning {plan.policy.name} on {count(len(plan.searched), 'task')}, with "
            f"{len(plan.held_out)} held out, against {terms.route.upstream}. Results go to {out}."
        )
        if not config.log_thoughts:
            process.say("warning: log_thoughts is off, so the model will read no thoughts.")
        process.tune()
        run_trials = _Trials(tuning, terms, replace(config, log_content=True))
        outside = Outside(run_trials, author.ask, process.say, Prices(config.prices))
        names = partial(free_names, plan.policy.name)
        try:
            found = tuning.run(outside, lambda: next(names(_taken(home))))
        except (Stopped, KeyboardInterrupt) as stop:
            process.say(f"stopped: {str(stop) or 'interrupted by SIGINT.'}")
            process.say(f"spent {tuning.spent} so far. The same command resumes.")
            return stop.status if isinstance(stop, Stopped) else 130
        if isinstance(found, SearchResult):
            print(_nothing_found(tuning, found, as_json))
            return int(found.cut_short)
        if not (found.choice.file and Path(found.choice.file).exists()):
            found.choice.file = str(write_winner(plan, found, home, _taken(home)).absolute())
            tuning.record.save(out)
        held_out.write("passk.svg", as_svg(found.findings.scores).encode())
        print(_winner_found(tuning, found, as_json))
        return 0


def _taken(home: Path) -> Container[str]:
    return Policies(home if home.is_dir() else None).paths()


class _Trials:
    """Runs jobs with `compare`'s runner."""

    def __init__(self, tuning: Tuning, terms: Terms, config: Config) -> None:
        self._tuning = tuning
        self._terms = terms
        self._config = config
        self._progress = trials.TrialPrinter(self._label)

    def __call__(self, folder: Folder, jobs: Sequence[Job], limit: int, patience: int) -> str:
        def told(result: Result, heard: Heard) -> None:
            if folder is self._tuning.searched:  # nothing reads a held-out trial but its score
                keep_transcript(folder, result, heard, self._config)
            self._progress(result, heard)

        terms = replace(self._terms, budget=limit, patience=patience)
        runner = Runner(terms, folder, told)
        if caught := trials.run(runner, jobs, replace(self._config, policies=folder.policies)):
            raise Stopped(runner.stopped, 128 + caught)
        return runner.stopped

    def _label(self, _: Result) -> str:
        tuning, plan = self._tuning, self._tuning.plan
        used = f"{tuning.spent.tokens / plan.budget:.0%} of budget"
        if not tuning.record.choice:
            return f"search, {used}"
        done = sum(result.success is not None for result in tuning.held_out.results)
        return f"held-out {done}/{2 * len(plan.held_out) * plan.trials}, {used}"


def _nothing_found(tuning: Tuning, found: SearchResult, as_json: bool) -> str:
    if as_json:
        more = {"verdict": "no_winner", "search_ended": found.why_it_ended}
        return sum_up([], []).as_json(tuning.spent, **more, file=None, diff=None)
    lines = [
        f"The search ended: {found.why_it_ended}",
        f"It found nothing better than {tuning.plan.policy.name}, so there is no gain to show. "
        "No policy was written, and the held-out tasks are still unused.",
        _cost(tuning),
    ]
    return "\n".join(map(one_line, lines))


def _winner_found(tuning: Tuning, tested: Tested, as_json: bool) -> str:
    choice, diff = tested.choice, policy_diff(tuning.plan.policy, tested.winner)
    if as_json:
        more = {"verdict": tested.verdict, "search_ended": choice.why_search_ended}
        return tested.findings.as_json(tuning.spent, **more, file=choice.file, diff=diff)
    file = Path(choice.file)
    if file.is_relative_to(Path.cwd()):
        file = file.relative_to(Path.cwd())
    lines = [
        f"The search ended: {choice.why_search_ended}",
        _cost(tuning),
        verdict_in_words(tuning.plan, tested, file.stem),
        f"Wrote {file}. A model wrote it, so review it before use.",
    ]
    lines += [f"Warning: {file.stem}: {problem}" for problem in problems(tested.winner)]
    if tested.verdict == "gain":
        use = ["think-proxy", "serve", "--policies", str(file.parent), "--policy", file.stem]
        lines.append(f"Then run: {shlex.join(use)}")
    table = f"On the held-out tasks alone:\n{tested.findings.as_text()}"
    return "\n\n".join([printable(diff), table, "\n".join(map(one_line, lines))])


def _cost(tuning: Tuning) -> str:
    return (
        f"Spent {tuning.spent} in all: {tuning.searched.spent} on the search's trials, "
        f"{tuning.record.spent} on proposals and {tuning.held_out.spent} on the held-out test."
    )
