"""A fast stand-in for the API: `python -m benchmarks.gateways.upstream PORT`.

It parses no JSON. The last cue in a request's body names a script, and the number of thoughts
after that cue is the round. The number of thoughts before it, which a proxy must have restored,
goes back in `request-id`. Blocking sockets make every event a write of its own: an event loop may
join writes.

`POST /scripts` adds scripts, `GET /last` returns the last request's body, and `POST /release` lets
the streams that are held open finish.
"""

import sys
import time
from dataclasses import dataclass
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Event

import msgspec

CUE = b"[cue "
THOUGHT = b"Weighing it up: "
TICK_SECONDS = 0.005
#: A held stream waits after this many events: by then its text has begun.
HOLD_AFTER = 5

_HEAD = (
    b"HTTP/1.1 200 OK\r\n"
    b"date: Thu, 01 Jan 2026 00:00:00 GMT\r\n"
    b"server: scripted\r\n"
    b"request-id: req_restored_%d\r\n"
    b"anthropic-organization-id: 00000000-0000-4000-8000-000000000000\r\n"
) + b"".join(
    b"anthropic-ratelimit-%s-%s\r\n" % (quota, field)
    for quota in (b"requests", b"tokens", b"input-tokens", b"output-tokens")
    for field in (b"limit: 400000", b"remaining: 399000", b"reset: 2026-01-01T00:00:01Z")
)
_JSON = _HEAD + b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
_STREAM = _HEAD + (
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-cache\r\ntransfer-encoding: chunked\r\n\r\n"
)


@dataclass(frozen=True)
class Script:
    #: For each round, its events, or its JSON body alone.
    rounds: list[list[bytes]]
    stream: bool = False
    #: Seconds between events.
    gap: float = 0
    #: Stay open until released, and meanwhile repeat `tick`, if there is one.
    hold: bool = False
    tick: bytes = b""


class Upstream(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 4096

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), Connection)
        self.scripts: dict[str, Script] = {}
        self.last = b""
        self.released = Event()


class Connection(StreamRequestHandler):
    server: Upstream
    disable_nagle_algorithm = True

    def handle(self) -> None:
        while line := self.rfile.readline():
            size = 0
            while header := self.rfile.readline().strip():
                if header[:15].lower() == b"content-length:":
                    size = int(header[15:])
            path, body = line.split()[1].partition(b"?")[0], self.rfile.read(size)
            if path == b"/v1/messages":
                self.answer(body)
            else:
                reply = self.control(path, body)
                self.request.sendall(_JSON % (0, len(reply), reply))

    def control(self, path: bytes, body: bytes) -> bytes:
        if path == b"/scripts":
            self.server.scripts |= msgspec.msgpack.decode(body, type=dict[str, Script])
        elif path == b"/release":
            released, self.server.released = self.server.released, Event()
            released.set()
        return self.server.last if path == b"/last" else b"{}"

    def answer(self, body: bytes) -> None:
        self.server.last = body
        send, released = self.request.sendall, self.server.released
        at = body.rindex(CUE) + len(CUE)
        script = self.server.scripts[body[at : body.index(b" ", at)].decode()]
        restored, parts = body.count(THOUGHT, 0, at), script.rounds[body.count(THOUGHT, at)]
        if not script.stream:
            send(_JSON % (restored, len(parts[0]), parts[0]))
            return
        send(_STREAM % restored)
        for position, event in enumerate(parts):
            if script.hold and position == HOLD_AFTER:
                while not released.wait(TICK_SECONDS if script.tick else None):
                    send(_chunk(script.tick))
            if script.gap:
                time.sleep(script.gap)
            send(_chunk(event))
        send(_chunk(b""))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


if __name__ == "__main__":
    Upstream(int(sys.argv[1])).serve_forever()
