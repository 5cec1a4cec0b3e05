"""Choices read from a fuzzer's bytes. A zero, or no byte left, picks the ordinary choice."""

import copy
import json
import random

from tests.support.replies import new_id

JUNK = [None, True, 0, 1, -1, 2.5, 1 << 70, "", " ", "x", "\ud800", [], {}, [None], [{}], ["x"]]
JUNK += ["text", "tool_use", "thinking", "tool_result", "fallback", "assistant", "user", "system"]
JUNK += [{"type": "text"}, [{"type": "tool_use"}], {"type": []}, "max_tokens", "end_turn"]
FIELDS = ["type", "index", "id", "name", "input", "text", "content", "citations", "usage", "delta"]
FIELDS += ["stop_reason", "incomplete", "iterations", "signature", "tool_use_id", "container"]
SCRAPS = [b"\n", b"\r", b"\n\n", b"\r\n", b"\r\r", b":", b'"', b"{", b"}", b" ", b"\\", b"\xff"]
SCRAPS += [b"\xef\xbb\xbf", b"data: ", b"event: ", b"\\ud800", b"1e999", b"\0", b"[" * 1200]


class Dice:
    def __init__(self, data):
        self._bytes = iter(data)
        self._ids = random.Random(0)

    def below(self, limit):
        value = next(self._bytes, 0)
        if limit > 256:
            value = value << 8 | next(self._bytes, 0)
        return value % limit

    def one_in(self, odds):
        return self.below(odds) == odds - 1

    def pick(self, options):
        return options[self.below(len(options))]

    def id(self, prefix):
        return new_id(prefix, self._ids)

    def split(self, data):
        """The same bytes, in pieces."""
        if self.one_in(8):
            size = 1 + self.below(40)
            cuts = range(size, len(data), size)
        else:
            cuts = sorted(self.below(len(data) + 1) for _ in range(self.below(6)))
        pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        return [piece for piece in pieces if piece]

    def damage_bytes(self, data):
        at = self.below(len(data) + 1)
        scrap = self.pick([*SCRAPS, b"", bytes([self.below(256)])])
        return data[:at] + scrap + data[at + self.pick([0, 1, 2, 9, len(data)]) :]

    def damage(self, value):
        """A copy of a JSON value with one part replaced, added, dropped, repeated or moved."""
        value = json.loads(json.dumps(value))
        if not (places := list(_places(value))):
            return value
        holder, key = self.pick(places)
        how, junk = self.below(4), copy.deepcopy(self.pick(JUNK))
        if how == 0:
            holder[key] = junk
        elif how == 1:
            del holder[key]
        elif isinstance(holder, dict):
            holder[self.pick(FIELDS)] = junk
        else:
            item = holder.pop(key) if how == 2 else copy.deepcopy(holder[key])
            holder.insert(self.below(len(holder) + 1), item)
        return value


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
