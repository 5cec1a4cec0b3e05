"""A scripted model on loopback that keeps a bill. It shares no code with the proxy."""

import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from benchmarks.bill.cache import BadRequest, PromptCache, count_tokens
from benchmarks.bill.conversation import Json

MODEL = "claude-sonnet-4-6"
#: That model's dollars for a million tokens.
PRICES = {
    "input_tokens": 3.0,
    "output_tokens": 15.0,
    "cache_creation_input_tokens": 3.75,
    "cache_read_input_tokens": 0.3,
}
#: The mean length of Claude 3.7's own thoughts in recorded τ-bench airline trials is 648.
THOUGHT_CHARACTERS = 650
_THOUGHT = ("Check this result against each rule. " * THOUGHT_CHARACTERS)[:THOUGHT_CHARACTERS]
_VERDICT = [
    {"type": "text", "text": "The customer was given these details, and agreed.\nVERDICT: YES"}
]


class Upstream:
    """Given a think tool, it thinks after each of the app's tool results. Then it says `reply`.

    If there is a `mistake`, it says that first, once. As a guard's judge, it says yes.
    """

    def __init__(self) -> None:
        self.url = ""
        self.reply: list[Json] = []
        self.mistake: list[Json] = []
        self.cache = PromptCache()
        self.tokens: Counter[str] = Counter()
        #: How many think calls the latest request held.
        self.thoughts_seen = 0
        #: And how many results that were errors.
        self.errors_seen = 0

    @property
    def dollars(self) -> float:
        return sum(count * PRICES[kind] for kind, count in self.tokens.items()) / 1_000_000

    def answer(self, request: Json) -> Json:
        usage = self.cache.use(request)
        content = _VERDICT if "tools" not in request else self._act(request)
        usage["output_tokens"] = sum(map(count_tokens, content))
        self.tokens.update(usage)
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": "tool_use" if _calls({"content": content}) else "end_turn",
            "stop_sequence": None,
            "usage": usage,
        }

    def _act(self, request: Json) -> list[Json]:
        calls = [_calls(message) for message in request["messages"]]
        self.thoughts_seen = sum(names.count("think") for names in calls)
        blocks = [block for message in request["messages"] for block in _blocks(message)]
        self.errors_seen = sum(bool(block.get("is_error")) for block in blocks)
        can_think = any(tool["name"] == "think" for tool in request["tools"])
        has_results = len(calls) > 1 and any(name != "think" for name in calls[-2])
        if can_think and has_results:
            return [_think_call()]
        mistake, self.mistake = self.mistake, []
        return mistake or self.reply

    async def handle(self, request: web.Request) -> web.Response:
        try:
            return web.json_response(self.answer(await request.json()))
        except BadRequest as reason:
            error = {"type": "invalid_request_error", "message": str(reason)}
            return web.json_response({"type": "error", "error": error}, status=400)


@asynccontextmanager
async def listening() -> AsyncIterator[Upstream]:
    upstream = Upstream()
    app = web.Application(client_max_size=128 << 20)
    app.router.add_post("/v1/messages", upstream.handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        upstream.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield upstream
    finally:
        await runner.cleanup()


def _blocks(message: Json) -> list[Json]:
    return [] if isinstance(message["content"], str) else message["content"]


def _calls(message: Json) -> list[str]:
    return [block["name"] for block in _blocks(message) if block["type"] == "tool_use"]


def _think_call() -> Json:
    call_id = f"toolu_{secrets.token_hex(12)}"
    return {"type": "tool_use", "id": call_id, "name": "think", "input": {"thought": _THOUGHT}}
