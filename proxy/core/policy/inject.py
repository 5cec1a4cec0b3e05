"""Add the tool and the prompt to a request, or in native mode the prompt and thinking."""

import re
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from proxy.core.policy import native
from proxy.core.policy.models import Model
from proxy.core.wire import notes
from proxy.core.wire.blocks import THINK, as_blocks
from proxy.core.wire.codec import Json, WrongShape, dumps
from proxy.core.wire.request import Request

DESCRIPTION = (
    "A private place to think. Calling it fetches nothing and changes nothing: it only adds your "
    "thought to a log. Use it when a step needs hard reasoning, or as scratch memory for things "
    "that you will need later."
)


@dataclass(frozen=True)
class Policy:
    name: str
    prompt: str = ""
    description: str = DESCRIPTION
    #: The prompt for native mode. None means that `prompt` serves for both.
    native: str | None = None
    summary: str = ""

    @cached_property
    def version(self) -> str:
        return sha256(dumps([self.prompt, self.description, self.native])).hexdigest()[:12]

    @cached_property
    def lacks_native_form(self) -> bool:
        mention = r"(?i)\bthink\W{0,2} tool|`think`|\bcall\w* think\b"
        return self.native is None and bool(re.search(mention, self.prompt))

    @cached_property
    def tool(self) -> Json:
        thought = {"type": "string", "description": "What you are thinking."}
        schema = {"type": "object", "properties": {"thought": thought}, "required": ["thought"]}
        return {"name": THINK, "description": self.description, "input_schema": schema}


BARE = Policy("none", summary="The bare tool, with no prompt")


@dataclass(frozen=True, slots=True)
class Injection:
    """What was added to a conversation. A thread stores it, to go on in the same way."""

    mode: str = "off"
    policy: str = BARE.name
    policy_version: str | None = None
    #: Calls of `think` are the proxy's to answer.
    hides: bool = False
    #: Thinking summaries were asked for by the proxy, so the caller does not get their text.
    blanks: bool = False
    has_tools: bool = False


def tool_names(request: Request) -> list[object]:
    """The caller's tools, wherever it declares them. One without a name counts as None."""
    tools = list(request.get("tools", list) or ())
    tools += [{}] * bool(request.get("mcp_servers"))
    for message, speaker in zip(request.messages, request.roles, strict=True):
        if speaker == "system":
            for block in as_blocks(message.get("content")):
                if block["type"] == "tool_addition" and type(added := block.get("tool")) is dict:
                    tools.append(added.get("definition") or added)
    if not all(type(tool) is dict for tool in tools):
        raise WrongShape("a tool is not an object")
    return [tool.get("name") for tool in tools]


def inject(
    request: Request, mode: str, policy: Policy, model: Model, tools: list[object], noted: list[str]
) -> Injection:
    """Change the request's fields. The bytes added depend only on the mode and the policy."""
    prompt, hides, blanks = policy.prompt, False, False
    if mode == "native":
        prompt = policy.prompt if policy.native is None else policy.native
        blanks = native.ask_for_summaries(request, model, noted)
        if policy.lacks_native_form:
            noted.append(notes.NO_NATIVE_FORM)
    elif THINK in tools:
        noted.append(notes.OWN_TOOL)
    else:
        hides = True
        request.fields["tools"] = [*(request.get("tools") or ()), policy.tool]
    if prompt:
        system = request.get("system") or []
        blocks = [] if type(system) is str and system.isspace() else as_blocks(system)
        request.fields["system"] = [*blocks, {"type": "text", "text": prompt}]
    return Injection(mode, policy.name, policy.version, hides, blanks, bool(tools))
