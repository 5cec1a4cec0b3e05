"""A policy: the prompt and the tool description that the model is given."""

import re
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from proxy.core.wire.blocks import THINK
from proxy.core.wire.codec import Json, dumps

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
    #: Globs of the tools whose calls get a second look if no thought came before them.
    check_before: tuple[str, ...] = ()

    @cached_property
    def version(self) -> str:
        # A policy without checkpoints keeps the version that it has in stored logs and results.
        parts = [self.prompt, self.description, self.native, *self.check_before]
        return sha256(dumps(parts)).hexdigest()[:12]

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
