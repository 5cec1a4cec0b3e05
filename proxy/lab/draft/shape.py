"""The shape of policy that gave the published gain, filled in from parts or left as a skeleton.

It says when to think, lists the checks and shows two worked examples. What is the same in every
domain is written here, so that no model has to get it right.
"""

from dataclasses import dataclass

from proxy.config.policy_text import NATIVE_LINE
from proxy.core.policy.prompt import Policy

_OPENING = """\
## The think tool

You have a `think` tool. The user never sees what you put in it, so it does not count as a reply."""

_CLOSING = """\
End each thought with the one thing that you will do next, and then do it. The result of `think` \
holds nothing new, so it needs no further thought."""

_RULES_PREVAIL = "Take every figure from the operator's rules, which prevail over this note."


@dataclass(frozen=True, slots=True)
class Example:
    situation: str
    thought: str


@dataclass(frozen=True, slots=True)
class Parts:
    when: str
    checks: str
    examples: tuple[Example, ...]
    native: str
    summary: str = ""
    check_before: tuple[str, ...] = ()


def assemble(name: str, parts: Parts) -> Policy:
    paragraphs = [
        _OPENING,
        f"Call it at these times:\n\n{parts.when}",
        f"Check whichever of these apply:\n\n{parts.checks}",
        _CLOSING,
        f"{_RULES_PREVAIL} The examples only show how thorough to be.",
        *map(_example, parts.examples),
    ]
    return Policy(
        name,
        "\n\n".join(paragraphs),
        native=f"{parts.native}\n\n{_RULES_PREVAIL}",
        summary=parts.summary,
        check_before=parts.check_before,
    )


def _example(example: Example) -> str:
    return (
        f"<example>\n<situation>\n{example.situation}\n</situation>\n"
        f"<thought>\n{example.thought}\n</thought>\n</example>"
    )


_USUAL_CASE = Example(
    "A common request, and what the tools have just returned.",
    "Rules: those that apply, with their exceptions.\n"
    "Information: what is in hand, and what is missing.\n"
    "Action: the planned step against each rule, with any sum written out.\n"
    "Next: the one thing to do now.",
)
_HARD_CASE = Example(
    "A request that looks fine, but that a rule forbids.",
    "The same steps, ending in what to tell the user instead.",
)

SKELETON = f"""\
+++
# The model never gets these lines, nor the "unsent" comments below. The policy works as it is.

# One line for `think-proxy policies`.
summary = ""

# Tools whose effect can't be undone, by name or glob, such as ["cancel_*", "send_refund"].
# Such a call is held once in a turn for a second look, which costs one more round.
check_before = []
+++
{_OPENING}

Call it at these times:

<!-- unsent: WHEN TO THINK. Name the steps at which your agent goes wrong. Each thought can cost a
round, so leave out the routine ones. -->
- before a step that is hard to undo
- after a result from another tool, if the next step is not obvious

Check whichever of these apply:

<!-- unsent: THE CHECKS. Write one line for each kind of request. Start with the rules that your
tools don't enforce. Leave prices and limits in your own rules, or the two will drift apart. -->
- which of the operator's rules apply, with their exceptions
- that you have every fact that those rules need
- that the step keeps to each of them

{_CLOSING}

{_RULES_PREVAIL}

<!-- unsent: TWO WORKED EXAMPLES. Write them from your own rules, with invented names, and put them
below this comment.

{_example(_USUAL_CASE)}

{_example(_HARD_CASE)}
-->

{NATIVE_LINE}
<!-- unsent: THE NATIVE FORM. Claude 5 and later get this instead of all the above, so repeat your
checks here. Don't mention the tool or ask for written reasoning, which they may refuse. -->
Before a step that is hard to undo, make sure that you know which of the operator's rules apply, \
that you have every fact that they need, and that the step keeps to each of them.

{_RULES_PREVAIL}
"""
