"""Write down thoughts and turns, less credentials and whatever the config redacts."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from proxy.config import Config
from proxy.config.schema import MB
from proxy.core.turn.machine import Thought
from proxy.core.wire import notes
from proxy.core.wire.codec import Json
from proxy.core.wire.failures import Failure
from proxy.server.credentials import scrub
from proxy.server.exchange import Exchange
from proxy.thoughts.write import LogFile, logger

_REMIND_SECONDS = 60
_BATCH_SECONDS = 0.05


class Observer(Protocol):
    """Something that counts, such as the metrics."""

    def turn(self, line: Json) -> None: ...
    def fault(self, kind: str) -> None: ...


class Journal:
    def __init__(
        self, config: Config, report: Callable[[str], None], observer: Observer | None
    ) -> None:
        self.file = LogFile(
            config.state_dir,
            max_bytes=config.log_file_mb * MB,
            files=config.log_files,
            days=config.log_days,
        )
        self._log = logger(self.file)
        self._report = report
        self._observer = observer
        self._waiting: list[tuple[Exchange, Json, Config, float]] | None = None
        self._reported: dict[str, float] = {}

    def thought(self, exchange: Exchange, thought: Thought, config: Config) -> None:
        text = _clean(thought.text, exchange, config) if config.log_thoughts else None
        fields = {"round": thought.round, "source": thought.source, "thought": text}
        self._write(exchange, "thought", exchange.about | fields | {"truncated": thought.truncated})

    def turn(
        self, exchange: Exchange, facts: Json, failure: Failure | None, config: Config
    ) -> None:
        total = (monotonic() - exchange.began) * 1000
        if facts["usage"] is None and not failure and not exchange.notes:
            # Nothing was read and nothing went wrong. A burst of such lines costs less in a batch.
            if self._waiting is not None:
                self._waiting.append((exchange, facts, config, total))
                return
            self._waiting = []
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        self._turn(exchange, facts, failure, config, total)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        for exchange, facts, config, total in waiting:
            self._turn(exchange, facts, None, config, total)

    def _turn(
        self, exchange: Exchange, facts: Json, failure: Failure | None, config: Config, total: float
    ) -> None:
        error = None
        if failure:
            given = failure.error()
            kind, message = (
                _clean(str(given[key]), exchange, config) for key in ("type", "message")
            )
            error = {"status": failure.status, "type": kind[:80], "message": message[:1000]}
        hidden = inside = 0.0
        for round_ in facts["round_details"]:
            inside += round_["ms"]
            hidden += round_["ms"] * round_["hidden"]
        line = exchange.about | facts
        line["error"] = error
        line["notes"] = list(dict.fromkeys(exchange.notes))
        line["timings"] = {
            "total_ms": round(total, 2),
            "hidden_ms": round(hidden, 2),
            "added_ms": round(max(0, total - inside), 2),
        }
        self._write(exchange, "turn", line)
        if self._observer:
            self._observer.turn(line)

    def fault(self, kind: str, message: str) -> None:
        """Count a fault of the proxy's own, and tell the operator at most once a minute."""
        if self._observer:
            self._observer.fault(kind)
        now = monotonic()
        if now - self._reported.get(kind, -_REMIND_SECONDS) >= _REMIND_SECONDS:
            self._reported[kind] = now
            self._report(message)

    def _write(self, exchange: Exchange, event: str, fields: Json) -> None:
        try:
            self._log.msg(event, **fields)
        except OSError as error:
            exchange.notes.append(note := notes.LOG_WRITE.format(error.strerror))
            self.fault("log_write", note)


def _clean(text: str, exchange: Exchange, config: Config) -> str:
    text = scrub(text, exchange.secrets)
    for pattern in config.redact:
        text = pattern.sub(lambda found: "[redacted]" if found[0] else "", text)
    return text
