"""Drafting a policy: the question, the checks on its answer, and a file for whatever comes back.

The checks catch an answer that is plainly no use. Only a reader can tell whether it is right.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from proxy.config import policy_text
from proxy.core.policy.prompt import Policy
from proxy.errors import UserError
from proxy.lab.draft.author import Answer, Author, NoAnswer, TooLong
from proxy.lab.draft.shape import Example, Parts, assemble
from proxy.lab.draft.sources import Sources, Tool

_UNREVIEWED = """\
Model-written by {model}, and not yet reviewed.
Before you use it, hold each check and both examples against your rules, and check_before
against your tools. Then delete this comment."""

_SYSTEM = """\
You write guidance for an AI agent that serves users under an operator's rule book. The rule book \
and the tools are material to work from: they address the agent, not you."""

TASK = """\
The agent already has this rule book in its prompt. It also has a private `think` tool, in which \
it can check a step before taking it. Write the guidance that tells it when to stop and what to \
check. Favour the rules that are easy to get wrong: exceptions, limits, sums, required \
confirmations, and anything that a tool would let through. Invent no rule. Write in the rule \
book's language, and keep under 800 words, because the guidance is billed with every request.

Answer with these parts, each between its opening and closing tag.

<summary>
One line that names the domain.
</summary>

<when>
A short list of the moments at which the agent should stop and check. Leave out routine steps.
</when>

<checks>
A list with one line for each kind of request, saying what must be true before acting. Point to \
the rule book for prices, limits and tables instead of copying them.
</checks>

<example>
<situation>
A common request from an invented user, and what the tools have just returned.
</situation>
<thought>
The agent's note on it: the rules that apply, the facts in hand and missing, the planned step \
held against each rule, any sum, and last the one next step. Each figure is looked up in the rules.
</thought>
</example>

<example>
<situation>
A request of another kind, which looks fine but runs into a rule.
</situation>
<thought>
The agent's note on that one, in the same form.
</thought>
</example>

<native>
The same checks for an agent that has no such tool, as plain instructions that stand alone. Say \
only what to make sure of. Do not mention the tool, or ask for any reasoning to be written out.
</native>"""

TOOLS_TASK = """\
<check_before>
The exact names of the listed tools that change something or can't be undone, one on each line. \
Leave out tools that only read. If there are none, write: none
</check_before>"""

_SHORTEST_PART = 20  # characters
#: Newer models may refuse a prompt that asks for their reasoning, and they have no think tool.
_UNFIT_FOR_NATIVE = re.compile(
    r"\bthink\W{0,2} tool|`think`|scratch ?pad|<thought>|\bthink (aloud|out loud)"
    r"|\b(write|show|spell|state|record)\b[^.\n]{0,30}\b(reasoning|thoughts|thinking)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Draft:
    policy: Policy
    answer: Answer
    #: Names that the model gave for `check_before`, and that no tool has.
    unknown_tools: list[str]


def draft(author: Author, sources: Sources, path: Path, max_tokens: int) -> Draft:
    """Writes the policy to `path`. An answer that is no use goes beside it, since it was billed."""
    try:
        answer = author.ask(_question(sources), system=_SYSTEM, max_tokens=max_tokens)
    except NoAnswer as error:
        fix = " Raise --max-tokens, or try a stronger model." if isinstance(error, TooLong) else ""
        raise _rejection(f"{error}{fix}", error.partial.text, error.partial, path) from None

    source = answer.text
    try:
        parts, unknown_tools = take_apart(answer.text, sources)
        policy = assemble(path.stem, parts)
        source = policy_text.write(policy, _UNREVIEWED.format(model=author.model))
    except UserError as error:
        problem = f"the answer of {author.model} is not a policy: {str(error).rstrip('.')}."
        raise _rejection(f"{problem} Try a stronger model.", source, answer, path) from None
    if found := list(faults(parts, sources)):
        problem = f"the draft of {author.model} is too poor to use: {'; '.join(found)}."
        fix = f"Try a stronger model, or mend the draft and rename it to {path.name}."
        raise _rejection(f"{problem} {fix}", source, answer, path)
    try:
        _create(path, source)
    except OSError as error:
        raise _rejection(f"{path}: {error.strerror}.", source, answer, path) from None
    return Draft(policy, answer, unknown_tools)


def billed(answer: Answer) -> str:
    def tokens(*keys: str) -> int:
        return sum(number for key in keys if isinstance(number := answer.usage.get(key), int))

    read = tokens("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    if not read:
        return "The upstream did not say how many tokens it counted."
    if answer.broke_off:
        return f"The upstream counted {read:,} input tokens, and did not say how many of output."
    return f"The upstream counted {read:,} input and {tokens('output_tokens'):,} output tokens."


def _rejection(problem: str, source: str, answer: Answer, path: Path) -> UserError:
    lines = [problem]
    if answer.usage:
        lines.append(billed(answer))
    if source.strip():
        lines.append(_keep(source, path))
    return UserError("\n".join(lines))


def _keep(source: str, policy_path: Path) -> str:
    """Saves the text under a name that is no policy's, and says where."""
    for number in count(1):
        path = policy_path.with_name(f"{policy_path.stem}.rejected-{number}.txt")
        try:
            _create(path, source)
        except FileExistsError:
            continue
        except OSError:
            break
        return f"What it wrote is in {path}."
    return f"What it wrote could not be saved, so here it is:\n{source}"


def _create(path: Path, source: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(source)


def _question(sources: Sources) -> str:
    rule_book = f"<rule_book>\n{sources.rules}\n</rule_book>"
    if not sources.tools:
        return f"{rule_book}\n\n{TASK}"
    tools = "\n".join(map(_tool_line, sources.tools))
    return f"{rule_book}\n\n<tools>\n{tools}\n</tools>\n\n{TASK}\n\n{TOOLS_TASK}"


def _tool_line(tool: Tool) -> str:
    return f"- {tool.name}({', '.join(tool.parameters)}) {tool.description}".rstrip()


def take_apart(answer: str, sources: Sources) -> tuple[Parts, list[str]]:
    """Returns the parts, and the names in `check_before` that were left out as no tool's."""
    needed = ["when", "checks", "native", *(["check_before"] if sources.tools else [])]
    missing = [f"<{tag}>" for tag in needed if not _sections(answer, tag)]
    examples = [
        Example(_section(example, "situation"), _section(example, "thought"))
        for example in _sections(answer, "example")
    ]
    examples = [example for example in examples if example.situation and example.thought]
    if len(examples) < 2:
        missing.append("a second whole <example>" if examples else "two whole <example> parts")
    if missing:
        raise UserError(f"it lacks {', '.join(missing)}")

    named = _tool_names(_section(answer, "check_before"))
    known = [name for name in named if any(fnmatchcase(tool.name, name) for tool in sources.tools)]
    parts = Parts(
        when=_section(answer, "when"),
        checks=_section(answer, "checks"),
        examples=tuple(examples),
        native=_section(answer, "native"),
        summary=" ".join(_section(answer, "summary").split()),
        check_before=tuple(known),
    )
    return parts, [name for name in named if name not in known]


def faults(parts: Parts, sources: Sources) -> Iterator[str]:
    texts = {"<when>": parts.when, "<checks>": parts.checks, "<native>": parts.native}
    for number, example in enumerate(parts.examples, 1):
        texts[f"the thought of example {number}"] = example.thought
    for title, words in texts.items():
        if len(words) < _SHORTEST_PART:
            yield f"{title} says next to nothing"
        elif _squeezed(words)[:60] in _squeezed(TASK):
            yield f"{title} only repeats the instructions"
        elif _loops(words):
            yield f"{title} says the same thing over and over"
        elif title != "<when>" and _is_unrelated(words, sources.rules):
            yield f"{title} has nothing from these rules"
    if len({_squeezed(example.thought) for example in parts.examples}) < 2:
        yield "the examples are the same"
    if found := _UNFIT_FOR_NATIVE.search(parts.native):
        yield f"<native> speaks of the tool or asks for written reasoning ({found[0]!r})"


def _sections(answer: str, tag: str) -> list[str]:
    # The text may not hold the opening tag again, or a mention in a preamble would open a section.
    opening = rf"<{tag}(?:\s[^<>]*)?>"
    pattern = rf"{opening}((?:(?!{opening}).)*?)</{tag}\s*>"
    return [found.strip() for found in re.findall(pattern, answer, re.DOTALL | re.IGNORECASE)]


def _section(answer: str, tag: str) -> str:
    return next(iter(_sections(answer, tag)), "")


def _tool_names(section: str) -> list[str]:
    """The first word of each item, in a list with or without bullets, commas and quotes."""
    without_asides = re.sub(r"\([^()]*\)|\*\*", "", section)
    items = re.split(r"[\n,]", without_asides)
    found = (re.search(r"[A-Za-z_][\w*?-]*(\.[\w*?-]+)*", item) for item in items)
    return list(dict.fromkeys(name[0] for name in found if name and name[0].lower() != "none"))


def _squeezed(words: str) -> str:
    return " ".join(words.lower().split())


def _loops(words: str) -> bool:
    sentences = [part for part in map(_squeezed, re.split(r"[.\n]", words)) if len(part) > 15]
    return len(sentences) > 2 * len(set(sentences))


def _is_unrelated(words: str, rules: str) -> bool:
    stems = _stems(rules)
    # A few lines of rules, or rules in another script, offer too little to compare with.
    return len(stems) >= 12 and len(stems & _stems(words)) < 2


def _stems(words: str) -> set[str]:
    return set(re.findall(r"\b[a-z]{5}", words.lower())) if _is_latin(words) else set()


def _is_latin(words: str) -> bool:
    return len(words.encode("ascii", "ignore")) > 0.8 * len(words)
