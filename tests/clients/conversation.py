"""What every client is put through: the modes, a scripted conversation, and the checks on it."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import rules
from tests.support.proxies import KEY, clean_environment
from tests.support.replies import reply, think, thinking

HERE = Path(__file__).parent
#: Telemetry, update checks and downloads of price or model lists.
QUIET = {
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "OTEL_SDK_DISABLED": "true",
}
#: In every thought, and in every summary that the caller did not ask for.
SECRET = "unseen"


def environment(home, **more):
    return clean_environment(HOME=str(home), ANTHROPIC_API_KEY=KEY, **QUIET, **more)


@dataclass(frozen=True)
class Mode:
    model: str
    #: The route's `think`, and the mode that this comes to.
    think: str
    expected: str
    #: Whether the model writes signed thinking blocks.
    signed: bool
    options: dict = field(default_factory=dict)

    @property
    def toml(self):
        return f'[routes.shop]\nthink = "{self.think}"\n'


MODES = {
    "tool": Mode("claude-sonnet-4-6", "on", "tool", False),
    "signed": Mode("claude-sonnet-4-6", "on", "tool", True, {"thinking": {"type": "adaptive"}}),
    "native": Mode("claude-sonnet-5-6", "on", "native", True),
    "tool-on-5": Mode("claude-sonnet-5-6", "tool", "tool", True),
}
THINK = object()


def script(mode, *rounds):
    """Replies from lists of blocks, in which THINK stands for a think call.

    A model without the tool says in one reply what it would have said over several rounds.
    """
    replies, held = [], []
    for number, blocks in enumerate(rounds):
        shown = [block for block in blocks if block is not THINK]
        if mode.expected == "tool":
            blocks = [think(f"{SECRET} thought {number}") if b is THINK else b for b in blocks]
        elif THINK in blocks and all(isinstance(block, str) for block in shown):
            held += shown
            continue
        else:
            words = "\n\n".join(held + [block for block in shown if isinstance(block, str)])
            blocks = [words] * bool(words) + [b for b in shown if not isinstance(b, str)]
            held = []
        summary = f"{SECRET if mode.expected == 'native' else 'open'} summary {number}"
        replies.append(reply(*[thinking(summary)] * mode.signed, *blocks))
    return replies


def hidden(replies):
    """The think calls, and the summaries that only the proxy asked for."""
    return [block for each in replies for block in each.content if SECRET in json.dumps(block)]


def check_invisible(replies, seen):
    assert SECRET not in seen
    assert not [block for block in hidden(replies) if block.get("id", SECRET) in seen]


def check_restored(replies, requests):
    """Each request holds every earlier round, block for block, and extends the one before it."""
    assert len(requests) == len(replies)
    before = []
    for number, body in enumerate(requests):
        turns = rules.merged(body["messages"])
        said = [_brief(turn["content"]) for turn in turns if turn["role"] == "assistant"]
        assert said == [_brief(each.content) for each in replies[:number]], f"request {number}"
        now = [[turn["role"], _brief(turn["content"])] for turn in turns]
        assert now[: len(before)] == before, f"request {number} would miss the prompt cache"
        before = now


def check_logged(mode, replies, proxy):
    source = mode.expected
    logged = [line["thought"] for line in proxy.log("thought") if line["source"] == source]
    assert logged == [b.get("thinking") or b["input"]["thought"] for b in hidden(replies)]
    for turn in proxy.log("turn"):
        assert (turn["route"], turn["policy"], turn["mode"]) == ("shop", "retail", mode.expected)
        assert (turn["error"], turn["notes"]) == (None, [])
    assert not proxy.reports


def _brief(blocks):
    """The upstream checks thinking blocks itself, and a client may rewrite its own calls' input."""
    return [
        [block["type"], block.get("text") or block.get("id") or block.get("tool_use_id")]
        + ([block["input"]] if block.get("name") == "think" else [])
        for block in blocks
    ]
