"""Wherever a stream is cut, and however, a guarded call or text is not sent before its verdict."""

import pytest

from proxy.core.turn.actions import Failed
from proxy.core.turn.review import Review
from proxy.guards import file
from tests.guards.shop import CARD, TOOLS, looked_up, refund
from tests.guards.test_replies import HONEST
from tests.support import replies
from tests.support.chat import request
from tests.support.core import Driver, make_plan
from tests.support.replies import call, reply, think, thinking
from tests.support.upstream import Upstream

ERROR = replies.frame(replies.error_body("overloaded_error", "Busy"))
MCP = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "crm", "input": {}}


@pytest.mark.parametrize("mode", ["tool", "native", "off"])
@pytest.mark.parametrize("ending", [b"", ERROR, b"data: {\n\n"], ids=["end", "error", "garbage"])
@pytest.mark.parametrize("opening", [thinking("Hm."), think("OK."), MCP], ids=lambda b: b["type"])
@pytest.mark.parametrize("on_reply", ["", HONEST], ids=["calls", "calls and text"])
def test_a_cut_at_every_frame(mode, ending, opening, on_reply):
    body = request(*looked_up(), tools=TOOLS, stream=True)
    plan = make_plan(replies.encode(body), mode, guards=file.parse(CARD + on_reply))
    made = reply(opening, "Done.", call(), refund(), refund("amex"), "Bye.")
    frames = [*map(replies.frame, replies.events(Upstream.message(body, made)))]
    for cut in range(len(frames) + 1):
        turn = Driver(plan)
        turn.start_round()
        turn.stream([*frames[:cut], ending])
        sent = turn.sent + (turn.outcome.data if isinstance(turn.outcome, Failed) else b"")
        assert b"refund_order" not in sent and isinstance(turn.outcome, Failed | Review)
        assert not on_reply or b"text_delta" not in sent
    assert isinstance(turn.outcome, Review)
