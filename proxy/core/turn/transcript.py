"""A turn as the model lived it: what goes into the next round, and what is stored at the end."""

from proxy.core.history import records, threads
from proxy.core.history.keys import marks, reply_keys
from proxy.core.history.plan import Plan
from proxy.core.history.records import PolicyRecord, ReplyRecord, Step, ThreadRecord
from proxy.core.history.restore import has_thinking
from proxy.core.history.splice import is_said, to_messages
from proxy.core.wire.blocks import THINKING, call_names, identity, unmarked
from proxy.core.wire.codec import Json, dumps, plain
from proxy.core.wire.rounds import Round


class Transcript:
    __slots__ = ("_container", "_plan", "_steps")

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._steps: list[Step] = []
        self._container: object = None

    def add(self, round_: Round, result: str | None) -> None:
        """Add a round. Its think calls get `result`, or with None are left out."""
        step = Step([])
        answered = round_.calls() if result else []
        for block in round_.blocks:
            value = block.value()
            if block.think and block in answered:
                value.setdefault("id", "")
                if not isinstance(value["input"], dict):
                    value["input"] = {"thought": block.text()}
                step.results.append(
                    {"type": "tool_result", "tool_use_id": value["id"], "content": result}
                )
            elif block.think or block.incomplete or (block.kind == "text" and not value["text"]):
                continue
            if block.hidden:
                step.hidden.append(len(step.content))
            step.content.append(value)
        if isinstance(container := round_.message.get("container"), dict):
            self._container = container.get("id")
        self._steps.append(step)

    def reword(self, result: str) -> None:
        """Answer the last round's think calls differently."""
        step = self._steps[-1]
        step.results = [{**block, "content": result} for block in step.results]

    def request(self, must_answer: bool, after: Round | None = None, say: str = "") -> bytes:
        """The next round's body. In a thread it continues `after`, with the results or `say`."""
        plan = self._plan
        fields = {
            key: value for key, value in plan.fields.items() if key != "fallback_credit_token"
        }
        if isinstance(resumption := plain(fields.get("resumption")), dict):
            fields["resumption"] = {key: resumption[key] for key in resumption if key != "token"}
        if container := self._container:
            given = plain(fields.get("container"))
            fields["container"] = given | {"id": container} if type(given) is dict else container
        if must_answer and not plan.injection.has_tools:
            fields["tool_choice"] = {"type": "none"}
        if after is None:
            return plan.body(fields, to_messages(self._with_lead()))
        fields.pop("system", None)
        fields.pop("tools", None)
        fields["thread"] = threads.continuing(plain(fields["thread"]), after.message.get("id"))
        message = {"role": "user", "content": say or self._steps[-1].results}
        return plan.body(fields, [message], history=False)

    def records(self, content: list[Json], first: Round, last: Round) -> dict[bytes, bytes]:
        """What to store for a finished turn, of which the caller saw `content`."""
        plan = self._plan
        shown = plan.lead.echo + content
        keys, chain = reply_keys(plan.scope, plan.chain, shown)
        stored = {}
        if plan.injection.mode != "off" and is_said(shown):
            record = self._reply_record(shown)
            signed = record.showed_thinking or any(has_thinking(s.content) for s in record.steps)
            if record.steps or signed or record.fresh:
                stored = dict.fromkeys(keys if record.steps else keys[:1], dumps(record))
            if signed and (policy := plan.policy):
                stored[records.policy_key(policy.name, policy.version)] = dumps(
                    PolicyRecord(policy)
                )
        if plan.thread:
            step = self._steps[-1]
            whole = len(step.results) == sum(block.think for block in last.blocks)
            position = ThreadRecord(
                plan.conversation,
                plan.injection,
                str(last.message.get("id")) if whole else None,
                call_names(step.content),
                step.results,
                (chain.link.hex(), chain.anchored),
                (plan.asked_thinking, plain(plan.fields.get("thinking"))),
            )
            stored[records.thread_key(plan.scope, str(first.message.get("id")))] = dumps(position)
        return stored

    def _reply_record(self, shown: list[Json]) -> ReplyRecord:
        plan, earlier = self._plan, self._plan.lead.record
        steps = self._with_lead()
        thinking = {
            identity(block): block.get("thinking")
            for step in steps
            for block in step.content
            if block["type"] in THINKING
        }
        seen = {identity(block): block for block in shown if block["type"] in THINKING}
        record = ReplyRecord(
            plan.conversation,
            plan.injection,
            marks=marks(shown),
            showed_thinking=bool(seen),
            summaries={
                mark: text
                for mark, block in seen.items()
                if not block.get("thinking") and type(text := thinking.get(mark)) is str and text
            },
            ghosts=[mark for mark in seen if mark not in thinking],
            fresh=plan.fresh or bool(earlier and earlier.fresh),
        )
        if any(step.hidden for step in steps):
            record.steps = [
                Step([unmarked(block) for block in step.content], step.hidden, step.results)
                for step in steps
            ]
        return record

    def _with_lead(self) -> list[Step]:
        """The turn's steps, the first of which goes on from a prefill or a paused reply."""
        lead = self._plan.lead.steps
        if not lead or lead[-1].results:
            return lead + self._steps
        before, after = lead[-1], self._steps[0]
        head, rest = list(before.content), list(after.content)
        if head and rest and 0 not in after.hidden and _is_bare_text(head[-1], rest[0]):
            head[-1] = {**head[-1], "text": head[-1]["text"] + rest.pop(0)["text"]}
        shift = len(head) + len(rest) - len(after.content)
        hidden = before.hidden + [position + shift for position in after.hidden]
        return [*lead[:-1], Step(head + rest, hidden, after.results), *self._steps[1:]]


def _is_bare_text(*blocks: Json) -> bool:
    return all(block["type"] == "text" and not block.get("citations") for block in blocks)
