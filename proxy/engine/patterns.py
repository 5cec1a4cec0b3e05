"""Apply the `redact` patterns. `redactor.py` runs this file as a process of its own.

So it imports only the standard library. A job is a pickle on standard input. Each text's answer
goes to standard output as soon as it is known: its size in 8 bytes, and then its UTF-8.
"""

import json
import os
import pickle
import re
import signal
import sys
from collections.abc import Sequence
from functools import lru_cache

MARK = "[redacted]"
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
#: A pattern's opening flags, and then a set of characters that is repeated without limit.
_OPENS_WITH_RUN = re.compile(
    r"(\(\?[aims]+\))?(\\[wdS]|\[\^?(?:[^\]\\]|\\.)+\])(?=\+|\{[1-9][0-9]*,\})", re.DOTALL
)


def redact(patterns: Sequence[re.Pattern[str]], text: str, may_be_json: bool = False) -> str:
    """In JSON, an escape such as `\\n` can hide a match, so each string is also read by itself."""
    if may_be_json and _is_json(text):
        text = _JSON_STRING.sub(lambda found: _redact_string(patterns, found[0]), text)
    for pattern in patterns:
        text = _replace(pattern, text)
    return text


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list | str)
    except (ValueError, RecursionError):
        return False


def _redact_string(patterns: Sequence[re.Pattern[str]], quoted: str) -> str:
    text = json.loads(quoted)
    redacted = redact(patterns, text)
    return quoted if redacted == text else json.dumps(redacted, ensure_ascii=False)


def _replace(pattern: re.Pattern[str], text: str) -> str:
    if (quick := _at_run_starts(pattern)) is not None:
        kept, at = [], 0
        # The last match may have ended inside a run, so the next can start there too.
        while (found := pattern.match(text, at) or quick.search(text, at)) and found[0]:
            kept.append(text[at : found.start()])
            at = found.end()
        if not found:  # else it matched nothing at all, and `sub` knows how to go on from that
            return MARK.join([*kept, text[at:]])
    return pattern.sub(lambda found: MARK if found[0] else "", text)


@lru_cache(maxsize=256)
def _at_run_starts(pattern: re.Pattern[str]) -> re.Pattern[str] | None:
    """For a pattern such as `[\\w.]+@...`, a form that is tried only where such a run starts.

    `re` tries it at each character of a long run, and reads to the run's end each time. But what
    matches from inside a run also matches from its start, so those tries never find anything.
    """
    if not (head := _OPENS_WITH_RUN.match(pattern.pattern)) or pattern.flags & re.VERBOSE:
        return None
    flags, rest = pattern.pattern[: head.start(2)], pattern.pattern[head.start(2) :]
    try:
        return re.compile(f"{flags}(?<!{head[2]}){rest}", pattern.flags)
    except re.error:  # the set does not end where it seemed to, as in `[^]+]`
        return None


def _serve() -> None:
    os.closerange(3, 1024)  # such as the proxy's listening socket
    for stop in (signal.SIGINT, signal.SIGTERM):  # a proxy that is stopping still has turns to log
        signal.signal(stop, signal.SIG_IGN)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    while True:
        try:
            patterns, texts, seconds = pickle.load(sys.stdin.buffer)
        except EOFError:  # the proxy has gone
            return
        # The kernel ends this process once it has computed for so long.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        for text, may_be_json in texts:
            answer = redact(patterns, text, may_be_json).encode("utf-8", "surrogatepass")
            sys.stdout.buffer.write(len(answer).to_bytes(8) + answer)
            sys.stdout.buffer.flush()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


if __name__ == "__main__":
    _serve()
