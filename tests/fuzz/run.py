"""Fuzz each target with atheris, and report every kind of fault found, not just the first.

A target has `build(dice)`, which makes a case of plain data, and `check(case)`, which raises on a
fault. The shortest case of each kind is saved. Move it to `found/` to keep it as a test.
"""

import argparse
import os
import pprint
import random
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

#: Cases at scale 1, which is what CI runs.
RUNS = {"parser": 10000, "frames": 4000, "turn": 5000, "restore": 2500}
LENGTH = 384


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--scale", type=int, default=1, help="run this many times as long")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"))
    parser.add_argument("--corpus", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.targets) - set(RUNS):
        parser.error(f"no target {', '.join(unknown)}. Valid: {', '.join(RUNS)}.")
    if args.corpus:
        return fuzz(args.targets[0], args)
    passed = [supervise(name, args) for name in args.targets]
    print(f"fuzz: {sum(passed)} passed, {passed.count(False)} failed")
    return 0 if all(passed) else 1


def supervise(name, args):
    """libFuzzer ends the process that it runs in, so each target gets its own."""
    shutil.rmtree(out := args.out / name, ignore_errors=True)
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as corpus:
        dice = random.Random(args.seed)
        for number in range(200):
            Path(corpus, str(number)).write_bytes(dice.randbytes(LENGTH))
        options = [f"--{key}={getattr(args, key)}" for key in ("scale", "seed", "out")]
        child = subprocess.run(
            [sys.executable, "-m", __spec__.name, name, *options, f"--corpus={corpus}"],
            env=os.environ | {"PYTHONHASHSEED": "0"},
            capture_output=True,
            text=True,
            errors="replace",
        )
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", child.stderr)
    if child.returncode or not done:
        print(f"{name}: the fuzzer stopped early\n{child.stdout[-3000:]}{child.stderr[-3000:]}")
        return False
    found = sorted(out.glob("*.case"))
    print(f"{name}: {done[1]} cases, {done[2]} edges, {len(found)} kinds of fault", flush=True)
    for path in found:
        print(f"  {path}")
    return not found


def fuzz(name, args):
    import atheris

    with atheris.instrument_imports(include=["proxy"]):
        import_module("proxy.engine.run")
        import_module("proxy.platforms")
    from tests.fuzz.dice import Dice

    target, shortest = import_module(f"tests.fuzz.{name}"), {}

    def one(data):
        case = target.build(Dice(data))
        try:
            target.check(case)
        except Exception as error:
            kind, size = kind_of(error), len(repr(case))
            if size < shortest.get(kind, sys.maxsize):
                shortest[kind] = size
                text = pprint.pformat(case, width=200, sort_dicts=False)
                (args.out / name / f"{name}-{kind}.case").write_text(text + "\n")

    flags = {
        "runs": RUNS[name] * args.scale,
        "seed": args.seed,
        "max_len": LENGTH,
        "len_control": 0,
        "timeout": 30,
        "reload": 0,
        "artifact_prefix": f"{args.out / name}/",
    }
    atheris.Setup([name, str(args.corpus), *(f"-{k}={v}" for k, v in flags.items())], one)
    atheris.Fuzz()


def kind_of(error):
    """An oracle's words, or else the exception and the last two functions that it went through."""
    frames = traceback.extract_tb(error.__traceback__)
    words = " ".join([type(error).__name__, *(frame.name for frame in frames[-2:])])
    if isinstance(error, AssertionError) and error.args and isinstance(error.args[0], str):
        words = error.args[0]
    return "-".join(re.findall(r"[a-z]+", words.lower()))[:80]


if __name__ == "__main__":
    sys.exit(main())
