"""Add the tool and the prompt to a request, or in native mode the prompt and thinking."""

from msgspec import Struct

from proxy.core.policy import native
from proxy.core.policy.models import Model
from proxy.core.policy.prompt import BARE, Policy
from proxy.core.wire import notes
from proxy.core.wire.blocks import THINK, as_blocks
from proxy.core.wire.codec import Json, WrongShape
from proxy.core.wire.request import Request
from proxy.core.wire.think_call import is_think, is_think_name


class Injection(Struct, frozen=True, omit_defaults=True):
    """What was added to a conversation. It is stored, so that a thread goes on in the same way."""

    mode: str = "off"
    policy: str = BARE.name
    policy_version: str | None = None
    #: Calls of `think` are the proxy's to answer.
    hides: bool = False
    #: Thinking summaries were asked for by the proxy, so the caller does not get their text.
    blanks: bool = False
    has_tools: bool = False
    #: The caller's tools whose names could pass for the think tool's, such as `Think`.
    lookalikes: tuple[str, ...] = ()
    #: The policy's globs of the tools that get a checkpoint.
    check_before: tuple[str, ...] = ()
    #: Each hidden round's results are followed by a copy of the request's reminders.
    repeats_reminders: bool = False

    @property
    def may_hide_rounds(self) -> bool:
        return self.hides or bool(self.check_before)

    def is_think(self, block: Json) -> bool:
        """Whether the block is a think call for the proxy to answer."""
        return self.hides and is_think(block) and block["name"] not in self.lookalikes


def lookalikes(tools: list[object]) -> tuple[str, ...]:
    return tuple([str(name) for name in tools if is_think_name(name) and name != THINK])


def tool_names(request: Request) -> list[object]:
    """The caller's tools, wherever it declares them. One without a name counts as None."""
    tools = list(request.get("tools", list) or ())
    if request.get("mcp_servers"):
        tools.append({})  # only the upstream knows what an MCP server's tools are called
    if "system" in request.roles:
        for message, speaker in zip(request.messages, request.roles, strict=True):
            for block in as_blocks(message.get("content")) if speaker == "system" else ():
                if block["type"] == "tool_addition" and type(added := block.get("tool")) is dict:
                    tools.append(added.get("definition") or added)
    if not all(type(tool) is dict for tool in tools):
        raise WrongShape("a tool is not an object")
    return [tool.get("name") for tool in tools]


def inject(
    request: Request, mode: str, policy: Policy, model: Model, tools: list[object]
) -> tuple[Injection, list[str]]:
    """Change the request's fields. Returns what was added, and notes on what could not be.

    The bytes added depend only on the mode and the policy. Anything else would make the prompt
    cache miss and break thinking signatures, which both rest on the system prompt and the tools.
    """
    prompt, hides, blanks = policy.prompt, False, False
    noted = []
    if mode == "native":
        prompt = policy.prompt if policy.native is None else policy.native
        if reason := native.obstacle(request, model):
            noted.append(notes.NO_THINKING.format(reason))
        else:
            blanks = native.ask_for_summaries(request, model)
        if policy.lacks_native_form:
            noted.append(notes.NO_NATIVE_FORM)
    elif THINK in tools:  # the API refuses two tools of one name
        noted.append(notes.OWN_TOOL)
    else:
        hides = True
        request.fields["tools"] = [*(request.get("tools") or ()), policy.tool]
        if _rules_out_thinking(request.table("tool_choice")):
            noted.append(notes.FORCED_CHOICE)
    if prompt:
        _add_to_system(request, prompt)
    added = Injection(
        mode,
        policy.name,
        policy.version,
        hides,
        blanks,
        bool(tools),
        lookalikes(tools),
        policy.check_before,
    )
    return added, noted


def _rules_out_thinking(choice: Json) -> bool:
    kind = choice.get("type")
    return kind == "none" or (kind == "tool" and choice.get("name") != THINK)


def _add_to_system(request: Request, prompt: str) -> None:
    """It goes last, because Claude Code's first system block must stay first."""
    system = request.get("system") or []
    # The API takes a blank system prompt as a string, but not as a block.
    blocks = [] if type(system) is str and system.isspace() else as_blocks(system)
    request.fields["system"] = [*blocks, {"type": "text", "text": prompt}]
