"""Replace what the `redact` patterns match in a text, within a limit of time."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from time import thread_time

import regex
from regex import Match, Pattern

from proxy.engine.redact import REDACTED, WITHHELD

#: The processor time that a matcher starts with, and what each character that it reads adds.
_SECONDS, _SECONDS_A_CHARACTER = 1.0, 5e-6
#: A short text's search keeps the interpreter's lock a while, since giving it up costs more.
_SHORT, _LOCKED_SECONDS = 10_000, 0.003
_PARTIAL_SECONDS = 0.05
#: How far past a cut a text is read, for the rest of a match that begins before it.
_PAST_THE_CUT = 10_000
_JSON_STRING = re.compile(r'"((?:[^"\\]++|\\.?)*+)"?')
#: A character as JSON or Python escapes it. Each further level of quoting adds backslashes.
_ESCAPE = re.compile(
    r"""(?<!\\)\\++(?:u(?P<high>[dD][89abAB][0-9a-fA-F]{2})\\++u(?P<low>[dD][c-fC-F][0-9a-fA-F]{2})
    | (?P<code>u[0-9a-fA-F]{4} | x[0-9a-fA-F]{2}) | (?P<letter>[nrt/"']))""",
    re.VERBOSE,
)
_HALF_AN_ESCAPE = re.compile(r"(?<!\\)\\++(?:u[dD][89abAB]..\\*+)?(?:[ux][0-9a-fA-F]{0,3})?\Z")
#: A pattern that opens with a set of characters, repeated without limit, perhaps as a group.
_OPENS_WITH_RUN = re.compile(
    r"""(?!.*\\[1-9g])  # with no reference to a group
    (\(\?[aims]+\))? (?P<edge>(\\b)?) (?P<group>\()?
    (?P<set>\\[wdS] | \[\^?+([^][\\]|\\.)+\]) ([+*]|\{\d+,\})
    (?(group)\))""",
    re.VERBOSE | re.DOTALL,
)
_LETTERS = {"n": "\n", "r": "\r", "t": "\t"}

#: Where a match starts and ends.
Span = tuple[int, int]


def redact(
    patterns: Sequence[Pattern[str]], text: str, may_be_json: bool = False, keep: int | None = None
) -> str:
    """One text, with a time limit of its own."""
    return Matcher(patterns).redact(text, may_be_json, keep)


class Matcher:
    """Applies the patterns to texts that share one time limit. Use it on one thread."""

    def __init__(self, patterns: Sequence[Pattern[str]]) -> None:
        self._patterns = [_once_a_run(pattern) for pattern in patterns]
        self._deadline = thread_time() + _SECONDS
        self.ran_out = False

    def redact(self, text: str, may_be_json: bool = False, keep: int | None = None) -> str:
        """The text, or its first `keep` characters, redacted. `WITHHELD` once time has run out."""
        if self.ran_out:
            return WITHHELD
        self._deadline += _SECONDS_A_CHARACTER * min(len(text), keep or len(text))
        try:
            if keep and len(text) > keep:
                return self._beginning(text, keep, may_be_json)
            return self._json(text) if may_be_json and _is_json(text) else self._plain(text)
        except TimeoutError:
            self.ran_out = True
            return WITHHELD

    def _plain(self, text: str) -> str:
        return _replace(text, self._spans(text))

    def _json(self, text: str) -> str:
        """JSON is read string by string first, which keeps it valid."""

        @cache  # keys come again and again
        def redact_string(quoted: str) -> str:
            string = json.loads(quoted)
            redacted = self._plain(string)
            return quoted if redacted == string else json.dumps(redacted, ensure_ascii=False)

        text = _JSON_STRING.sub(lambda found: redact_string(found[0]), text)
        return _replace(text, self._matches(text))

    def _beginning(self, text: str, keep: int, may_be_json: bool) -> str:
        """The whole text is read only if a match from before the cut may reach far past it."""
        is_json = may_be_json and text.lstrip().startswith(("{", "[", '"'))
        end = keep + _PAST_THE_CUT
        if end < len(text) and self._is_cut_short(text[:end], keep, is_json):
            end = len(text)
            self._deadline += _SECONDS_A_CHARACTER * end
        spans = self._spans(text[:end])
        if is_json:  # A pattern with ^ or $ matches a string only when it is read by itself.
            spans_in = cache(self._spans)
            for string in _JSON_STRING.finditer(text, 0, end):
                at = string.start(1)
                if at >= keep:
                    break
                spans += [(at + start, at + stop) for start, stop in spans_in(string[1])]
        return _replace(text[:keep], [span for span in spans if span[0] < keep])

    def _is_cut_short(self, text: str, keep: int, is_json: bool) -> bool:
        """Whether more text might complete a match that starts before `keep`."""
        text = _HALF_AN_ESCAPE.sub("", text)
        starts = [0]
        if is_json:
            strings = _JSON_STRING.finditer(text)
            starts += [string.start(1) for string in strings if string.end(1) == len(text)]
        return any(
            at + start < keep
            for at in starts
            for start, _ in _both_ways(self._unfinished, text[at:])
        )

    def _spans(self, text: str) -> list[Span]:
        return _both_ways(self._matches, text)

    def _matches(self, text: str) -> list[Span]:
        found = [match for pattern in self._patterns for match in self._whole(pattern, text)]
        return [match.span() for match in found if match[0]]

    def _whole(self, pattern: Pattern[str], text: str) -> list[Match[str]]:
        if len(text) < _SHORT:
            with suppress(TimeoutError):
                return list(pattern.finditer(text, concurrent=False, timeout=_LOCKED_SECONDS))
        return list(pattern.finditer(text, concurrent=True, timeout=self._seconds_left()))

    def _unfinished(self, text: str) -> list[Span]:
        """The matches that the end of the text has cut short."""
        found = [self._partial(pattern, text) for pattern in self._patterns]
        return [match.span() for match in found if match and match[0]]

    def _partial(self, pattern: Pattern[str], text: str) -> Match[str] | None:
        # Whole matches are made to fail, or one inside the unfinished match would be preferred.
        end_of_comment = "\n" if pattern.flags & regex.VERBOSE else ""
        source = f"(?>{pattern.pattern}{end_of_comment})(*SKIP)(*FAIL)"
        search = partial(regex.search, string=text, flags=pattern.flags, partial=True)
        try:
            return search(source, timeout=_PARTIAL_SECONDS)
        except TimeoutError:
            # A partial search is quadratic if a text that the pattern requires never comes.
            # This form matches the same, and requires none.
            return search("(?!)|" + source, timeout=self._seconds_left())

    def _seconds_left(self) -> float:
        return max(0, self._deadline - thread_time())


@lru_cache(maxsize=256)
def _once_a_run(pattern: Pattern[str]) -> Pattern[str]:
    """The same matches, but a pattern such as `[\\w.]+@` is tried only once in each run.

    It would be tried at each character of a long run of hex, and read to the run's end each time.
    But what matches from inside a run also matches from its start, so those tries find nothing.
    """
    opening = _OPENS_WITH_RUN.match(pattern.pattern)
    if not opening:
        return pattern
    # `\G` is the end of the last match, which may be inside a run.
    edge, characters = opening["edge"], opening["set"]
    not_tried_yet = rf"{edge}(?<!{edge}(?:{characters}(?!\G))+?)"
    return regex.compile(not_tried_yet + pattern.pattern, pattern.flags)


def _both_ways(find: Callable[[str], list[Span]], text: str) -> list[Span]:
    """An escape such as `\\n` can hide a match, so the text is also read without escapes."""
    spans = find(text)
    if "\\" in text:
        unescaped = _Unescaped(text)
        spans += map(unescaped.original, find(unescaped.text))
    return spans


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list | str)
    except (ValueError, RecursionError):
        return False


def _replace(text: str, spans: list[Span]) -> str:
    """Spans that overlap are replaced as one."""
    kept, at = [], 0
    for start, end in sorted(spans):
        if start >= at:
            kept.append(text[at:start])
        at = max(at, end)
    return REDACTED.join([*kept, text[at:]])


class _Unescaped:
    """A text with its escapes undone."""

    def __init__(self, text: str) -> None:
        #: Where each escape's character stands, and how much shorter the text is after it.
        self._places: list[int] = []
        self._shorter = [0]
        self.text = _ESCAPE.sub(self._undo, text)

    def original(self, span: Span) -> Span:
        """The same place in the text that still has its escapes."""
        start, end = (at + self._shorter[bisect_left(self._places, at)] for at in span)
        return start, end

    def _undo(self, escape: re.Match[str]) -> str:
        self._places.append(escape.start() - self._shorter[-1])
        self._shorter.append(self._shorter[-1] + len(escape[0]) - 1)
        if escape["high"]:
            return bytes.fromhex(escape["high"] + escape["low"]).decode("utf-16-be")
        if escape["code"]:
            return chr(int(escape["code"][1:], 16))
        return _LETTERS.get(escape["letter"], escape["letter"])
