"""How real clients change a reply as they send it back, and which changes must lose its key.

The rewritten inputs are those that `make test-clients` provokes, kept here to run without it.
"""

import pytest

from proxy.core.history.digests import of_reply
from proxy.core.history.keys import History, Scope
from proxy.core.wire.request import Request
from tests.support.chat import request, results_for
from tests.support.replies import call, encode, text

ID = "toolu_01Y3kKyDBpS25PUI4xQeoWJt"
#: The tool, the input that the model wrote, and the input that came back.
REWRITTEN = {
    "claude-code-drops-a-cd": ("Bash", {"command": "cd /app && ls"}, {"command": "ls"}),
    "claude-code-reads-a-number": (
        "Bash",
        {"command": "ls", "timeout": "5000"},
        {"command": "ls", "timeout": 5000},
    ),
    "claude-code-fills-in-an-edit": (
        "Edit",
        {"file_path": "a", "old_string": "one", "new_string": "two"},
        {"replace_all": False, "file_path": "a", "old_string": "one", "new_string": "two"},
    ),
    "claude-code-trims-lines": (
        "Write",
        {"file_path": "a", "content": "one  \ntwo"},
        {"file_path": "a", "content": "one\ntwo"},
    ),
    "vercel-ai-fills-in-defaults": ("lookup", {"order": "A1"}, {"order": "A1", "limit": 10}),
}


def history(*messages, scope=b"key"):
    return History(
        Request(encode(request(*messages))), Scope.of(scope, scope, None, None), ("", "")
    )


def stored(blocks, *before, scope=b"key"):
    so_far = history(*before, scope=scope)
    return so_far.chain.keys(of_reply(scope, blocks), so_far.scope.who_digest, b"").visits[0]


def exchange(*blocks):
    results = results_for(blocks) or "Go on"
    return {"role": "assistant", "content": [*blocks]}, {"role": "user", "content": results}


def found(block, echo, scope=b"key"):
    return (
        stored([block], "Hi")
        == history("Hi", *exchange(echo), scope=scope).echoes[0].keys.visits[0]
    )


@pytest.mark.parametrize(("name", "written", "echoed"), REWRITTEN.values(), ids=REWRITTEN)
def test_a_rewritten_input_keeps_the_reply_and_those_after_it(name, written, echoed):
    assert found(call(name, ID, **written), call(name, ID, **echoed))
    # A thread or a resumed session can hold the call in one form first, and the other later.
    keys = stored([text("Done.")], "Hi", *exchange(call(name, ID, **written)))
    later = history("Hi", *exchange(call(name, ID, **echoed)), *exchange(text("Done.")))
    assert later.echoes[1].keys.visits[0] == keys


@pytest.mark.parametrize(
    "id",
    [
        "Xq3vT8LbN0pZr5KdW2yHc7MfA9sJe4Ug",
        "call_9f2c41d7be0a4c6385e1f7a2",
        "call_3f2b8c1e-7a45-4d90-b6e3-52c1f08a9d74",
    ],
)
def test_the_long_random_ids_of_other_servers_do_the_same(id):
    assert found(call(id=id, n=1), call(id=id, n=2))


@pytest.mark.parametrize(
    "id",
    [
        "call_0",
        "functions.lookup:0",
        "toolu_000000000000000000000001",
        "call_1735106477123456789",
        "call_20261225061530123456789047",
        "toolcall1735106477123456789",
        "call-lookup-2026-12-25-1735106489",
        "call_9f2c41d7be0a4c63",
    ],
)
def test_an_id_that_could_be_guessed_or_repeated_needs_the_input_too(id):
    assert found(call(id=id, n=2.0), call(id=id, n=2))
    assert not found(call(id=id, customer="Ann"), call(id=id, customer="Bob"))


def test_another_id_tool_or_credential_finds_nothing():
    assert not found(call(id=ID), call(id=ID[:-1] + "u"))
    assert not found(call(id=ID), call("cancel", ID))
    assert not found(call(id=ID), call(id=ID), scope=b"other")
