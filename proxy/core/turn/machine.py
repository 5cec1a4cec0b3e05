"""The turn machine: the upstream's bytes go in, and typed actions come out.

For each round the engine calls `start_round`. It then calls `feed` and `close` for a stream,
`receive` for JSON, or `fail`, until one of them returns a `RoundEnd`. If that is a `Review`, it
gets the verdicts and calls `reviewed`, which returns the real end.

| state         | on            | goes to                                                        |
|---------------|---------------|----------------------------------------------------------------|
| FIRST_DUE     | `start_round` | READING_FIRST                                                  |
| READING_FIRST | `NextRound`   | LATER_DUE, or FIRST_DUE if thinking or markers were rejected   |
| LATER_DUE     | `start_round` | READING_LATER                                                  |
| READING_LATER | `NextRound`   | LATER_DUE                                                      |
| READING_*     | `Review`      | REVIEWING                                                      |
| REVIEWING     | `reviewed`    | back to READING_*, and on from there                           |
| READING_*     | `Finished`    | FINISHED                                                       |
| READING_*     | `Failed`      | FAILED                                                         |

The first round differs from later ones. It opens the caller's reply and decides whether that is a
stream, and its errors are for the caller's own client to retry.

Invariants:
- No frame of a think call or a held call is ever sent. Every think call becomes a `Thought`.
- No frame of a call or a text that an enforced guard covers is sent before its verdicts are in.
- The end of a reply is only ever in `Finished`, so the engine can store and log before it.
- A turn whose last round did not end properly ends in `Failed`, never in `Finished`.

The last does not hold for an unchanged request with no guards. Its reply is read only for the log:
the caller gets the upstream's own bytes, whatever they are.
"""

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto

from proxy.core.plan import Plan
from proxy.core.turn import content, giving_up, remember, review, summary, transcript
from proxy.core.turn.actions import Action, Failed, Finished, NextRound, Note, Send, Thought
from proxy.core.turn.entry import TurnEntry
from proxy.core.turn.reader import RoundReader
from proxy.core.turn.reply import Reply, json_ending, paused_ending, stream_ending
from proxy.core.turn.review import Reviews, Verdict
from proxy.core.turn.transcript import Transcript, to_thoughts
from proxy.core.wire import notes
from proxy.core.wire.blocks import texts_in
from proxy.core.wire.codec import Json, loads_or_none
from proxy.core.wire.errors import ApiError, Failure
from proxy.core.wire.quoting import is_quoted
from proxy.core.wire.rounds import Round, opening_round, wants_results, was_interrupted
from proxy.core.wire.sse import BrokenStream, Frame

_ROUNDS_AFTER_CAP = 2


class State(Enum):
    FIRST_DUE = auto()
    READING_FIRST = auto()
    LATER_DUE = auto()
    READING_LATER = auto()
    REVIEWING = auto()
    FINISHED = auto()
    FAILED = auto()


class TurnMachine:
    def __init__(self, plan: Plan, line_limit: int) -> None:
        self._plan = plan
        self._line_limit = line_limit
        self._state = State.FIRST_DUE
        #: The turn as the caller sees it, and as the model does.
        self._reply = Reply(
            prefill=plan.has_prefill, blanks=plan.injection.blanks, renumbers=plan.enforces
        )
        self._transcript = Transcript(plan)
        self._streams = False
        self._rounds: list[Round] = []
        self._thoughts: list[str] = []
        #: How many rounds had their think calls answered, and how many were sent again.
        self._answered = self._retries = 0
        #: Each of these two is forgiven once in a turn.
        self._had_cut_thought = self._had_empty_round = False
        self._usage_incomplete = False
        self._reviews = Reviews(plan, self._rounds)
        #: The JSON of the round that has just ended, if it had any.
        self._body = b""
        #: Whether the reply passes as it comes, whether the reader has given up on it, and its
        #: bytes that have yet to go out.
        self._relays = self._is_unreadable = False
        self._unsent = bytearray()
        self._actions: list[Action] = []

    @property
    def state(self) -> State:
        return self._state

    def start_round(self) -> bytes | None:
        """Returns the round's request, or None if the caller's own bytes are to go upstream."""
        plan, first = self._plan, self._state is State.FIRST_DUE
        assert first or self._state is State.LATER_DUE
        self._state = State.READING_FIRST if first else State.READING_LATER
        self._reader = self._new_reader(first)
        self._rounds.append(self._reader.round)
        self._relays = plan.is_unchanged and not plan.guards
        return None if first and plan.is_unchanged else self._transcript.next_request()

    def feed(self, chunk: bytes) -> list[Action]:
        """Take part of a stream."""
        if self._state is State.READING_FIRST:
            self._streams = True
        if self._relays:
            self._unsent += chunk
        try:
            if not self._is_unreadable and (end := self._reader.feed(chunk)):
                self._stream_ended(end)
            else:
                self._send()
        except BrokenStream as error:
            self._reply_is_broken(error)
            if self._relays:
                self._send()
        return self._take_actions()

    def close(self) -> list[Action]:
        """The stream has ended, and the round has not."""
        try:
            if not self._is_unreadable and (end := self._reader.close()):
                self._stream_ended(end)
            elif self._relays:
                raise BrokenStream("the stream ended early")
            else:
                self._round_failed(Failure.of(ApiError(502, "the upstream's stream ended early.")))
        except BrokenStream as error:
            self._reply_is_broken(error)
            if self._relays:
                self._end_with(b"", {})
        return self._take_actions()

    def receive(self, body: bytes) -> list[Action]:
        """Take a whole JSON reply."""
        message = loads_or_none(body)
        try:
            if type(message) is not dict:
                raise BrokenStream("it is not a message")
            if type(message.get("content")) is list:
                self._reader.receive(message)
                self._body = body
                self._round_ended()
            elif self._state is State.READING_FIRST and self._may_pass_unread(message, body):
                self._end_with(body, {})  # a token count, or something else with no content
            else:
                raise BrokenStream("it is not a message")
        except BrokenStream as error:
            self._reply_is_broken(error)
            if self._relays:
                self._end_with(body, {})
        return self._take_actions()

    def fail(self, failure: Failure, *, accepted: bool = True) -> list[Action]:
        """The round failed. If the upstream had `accepted` it, it may have been billed."""
        self._round_failed(failure, accepted)
        return self._take_actions()

    def reviewed(self, verdicts: list[Verdict]) -> list[Action]:
        """Take the verdicts on a `Review`."""
        assert self._state is State.REVIEWING
        is_first = not opening_round(self._rounds).hidden
        self._state = State.READING_FIRST if is_first else State.READING_LATER
        try:
            self._after_review(verdicts)
        except BrokenStream as error:
            self._reply_is_broken(error)
        return self._take_actions()

    def abandon(self, verdicts: Sequence[Verdict] = ()) -> list[Action]:
        """The turn is being ended from outside. Returns what the running round has thought.

        `verdicts` are those that have come in so far, if it is in a review.
        """
        if self._state is State.REVIEWING:
            self._reviews.take(verdicts)
        if self._state in (State.READING_FIRST, State.READING_LATER, State.REVIEWING):
            self._usage_incomplete = True
            self._collect_thoughts()
            self._state = State.FAILED
        return self._take_actions()

    def early_records(self) -> dict[bytes, bytes]:
        """What to store before the caller gets a whole call, since it may hang up right then."""
        if self._state is not State.FINISHED and self._reply.has_whole_call():
            with suppress(BrokenStream):
                transcript = self._transcript.copy()
                return remember.early_records(self._plan, transcript, self._reader.round)
        return {}

    def describe(self, entry: TurnEntry, partly_sent: bool = False) -> None:
        """Fill in what the turn did and cost. `partly_sent`: the caller got some of a stream."""
        finished = self._state is State.FINISHED
        entry.thoughts = len(self._thoughts)
        entry.usage_incomplete = self._usage_incomplete
        summary.add_plan(entry, self._plan)
        summary.add_rounds(entry, self._rounds, finished)
        if finished:
            summary.add_ending(entry, self._plan, self._reader.round, self._reply)
        entry.guards = self._reviews.checks(finished, entry.has_content)
        entry.withheld = self._reviews.withheld(entry.has_content)
        if entry.content and (finished or partly_sent):
            closing = self._reader.round if self._reviews.gave_up else None
            entry.content.output = content.of_reply(self._rounds, closing, finished)
        if entry.content and not (entry.tool_calls or entry.guards):
            entry.content.tools = None  # they are long, and only a judged call needs them

    def _new_reader(self, first: bool) -> RoundReader:
        limit = self._line_limit
        return RoundReader(self._reply, self._plan, self._reviews, first=first, line_limit=limit)

    def _stream_ended(self, last: Frame) -> None:
        if last.kind == "error":
            if self._relays:  # the failure brings this frame with it
                del self._unsent[self._unsent.rfind(last.raw.rstrip()) :]
            self._round_failed(Failure.from_event(last))
        else:
            self._round_ended()

    def _round_ended(self) -> None:
        """Decide what follows a round that ended properly, as the table in the docs says."""
        round_ = self._reader.round
        self._note_upstream_calls(round_)
        if self._state is State.READING_LATER and _is_silent(round_):
            self._reader.flush()
            is_empty = self._reply.is_empty()
            if is_empty or self._reviews.is_unanswered():
                if not self._had_empty_round:
                    return self._ask_again(round_)
                if self._reviews.stops:
                    self._hide_round(round_)
                    return self._give_up()
            if is_empty and self._plan.holds_text:
                self._show_draft()
        asked = self._reviews.begin(thinks_on=self._thinks_on(round_))
        if asked is None:
            return self._after_review([])
        self._state = State.REVIEWING
        self._send()
        self._actions.append(asked)

    def _thinks_on(self, round_: Round) -> bool:
        """Whether the round has only think calls, and these are to be answered."""
        calls = round_.calls()
        if not calls or not all(call.think for call in calls):
            return False
        if wants_results(round_):
            return True
        is_cut = round_.stop_reason == "max_tokens" and round_.blocks[-1].think
        # A continuation cannot rewrite what the upstream holds, so it cannot close the call.
        return is_cut and not self._had_cut_thought and self._plan.thread != "continue"

    def _after_review(self, verdicts: list[Verdict]) -> None:
        round_ = self._reader.round
        if self._reviews.take(verdicts):
            self._reply.hide_calls()  # all of them, since one may have passed on another's account
            self._reply.hide_text()  # it may say that the step is done
            if self._reviews.call_stops and not self._streams:  # and so may earlier rounds' text
                self._reply.drop_text()
                self._transcript.hide_text()
            is_paused_at_calls = round_.stop_reason == "pause_turn" and round_.callers_calls()
            if wants_results(round_) or is_paused_at_calls:
                return self._hold_round(round_, is_stopped=True, answers_calls=True)
            if self._reviews.text_stops and _can_be_told(round_):
                return self._hold_round(round_, is_stopped=True, answers_calls=False)
        elif self._reviews.to_hold():
            return self._hold_round(round_, is_stopped=False, answers_calls=True)
        elif self._thinks_on(round_):
            return self._answer_thoughts(round_, cut=not wants_results(round_))
        self._reader.flush()
        self._finish(round_)

    def _answer_thoughts(self, round_: Round, cut: bool) -> None:
        """A hidden round: give its think calls a result, and ask for the next round."""
        max_rounds = self._plan.options.route.max_rounds
        self._flush_hidden_round(round_)
        capped = self._answered + 1 >= max_rounds
        if cut:
            result = transcript.CUT_SHORT
        elif capped:
            result = transcript.ACT_NOW
        else:
            result = transcript.NOTED
        step = self._transcript.add(round_, to_thoughts(round_, result))
        self._answered += 1
        self._had_cut_thought |= cut
        if cut or capped:
            self._transcript.insist_on_answer()
        if capped:
            self._note(notes.ROUND_CAP)
        if self._plan.thread and not cut:
            self._transcript.continue_thread(round_, step.results)
        self._transcript.count_shown(round_)
        self._hide_round(round_)
        if self._answered < max_rounds + _ROUNDS_AFTER_CAP:
            return self._next_round(NextRound())
        message = (
            f"the model thought for {self._answered} rounds and did not act when told to. "
            f"Raise max_rounds (now {max_rounds}), or loosen tool_choice."
        )
        self._end_with_error(Failure.of(ApiError(422, message, retry=False)))

    def _hold_round(self, round_: Round, *, is_stopped: bool, answers_calls: bool) -> None:
        """A hidden round: run nothing, and tell the model why in the caller's place.

        What it showed is not taken off `max_tokens`, or the calls might not fit a second time.
        """
        self._reply.hide_calls()
        self._flush_hidden_round(round_)
        answers, told = self._reviews.hold()
        to_think = transcript.NOTED if is_stopped else next(iter(answers.values()))
        answers = to_thoughts(round_, to_think) | answers if answers_calls else {}
        step = self._transcript.add(round_, answers, is_stopped, told)
        if self._plan.thread:
            self._transcript.continue_thread(round_, step.results)
        self._hide_round(round_)
        if self._reviews.stops < review.MOST_STOPS:
            self._next_round(NextRound())
        else:
            self._give_up()

    def _give_up(self) -> None:
        """End the turn with the guards' words, as if the model had said them in a last round."""
        self._reviews.gave_up = True
        message, noted = giving_up.closing_message(self._plan, self._reader.round.message)
        self._actions += map(Note, noted)
        self._reader = self._new_reader(first=False)
        self._reader.receive(message)
        self._reader.flush()
        self._finish(self._reader.round)

    def _note_upstream_calls(self, round_: Round) -> None:
        if not self._plan.guards or not (calls := round_.upstream_calls()):
            return
        for guard in self._plan.guards.on_calls:
            if any(guard.covers(*call.tool) for call in calls):
                reason = f"guard {guard.name} matches a tool that the upstream has run itself"
                self._note(notes.NOT_GUARDED.format(reason))

    def _flush_hidden_round(self, round_: Round) -> None:
        """Pass on the backlog of a hidden round, less any text that the plan holds back."""
        if self._plan.holds_text:
            self._reply.hide_text()
        self._reader.flush()
        if any(block.hidden and block.kind == "text" for block in round_.blocks):
            self._note(notes.DRAFT_HIDDEN)

    def _ask_again(self, round_: Round) -> None:
        """Drop a round that showed nothing, and tell the model that the user is still waiting."""
        self._had_empty_round = True
        self._note(notes.EMPTY_ROUND)
        answered = max(number for number, each in enumerate(self._rounds, 1) if each.hidden)
        if answered == self._reviews.held_round:
            words = self._transcript.add_to_answers(review.STILL_WAITING)
        else:
            self._transcript.reword(words := transcript.NOTHING_SEEN)
        if self._plan.thread == "continue":
            self._transcript.continue_thread(round_, words)
        self._hide_round(round_)
        self._next_round(NextRound())

    def _show_draft(self) -> None:
        """The only document was written before a thought, and held back. It is the answer.

        One from before a held call is not: it may report a step that was never taken.
        """
        rounds = self._rounds[self._reviews.held_round :]
        blocks = [block for round_ in rounds for block in round_.blocks if block.kind == "text"]
        if drafts := [block.value() for block in blocks if block.hidden and block.text().strip()]:
            self._reader.append(drafts[-1])

    def _hide_round(self, round_: Round) -> None:
        self._collect_thoughts()
        self._reply.next_round()
        round_.hidden = True

    def _finish(self, round_: Round) -> None:
        first = opening_round(self._rounds)
        records = remember.finished_records(
            self._plan, self._transcript, self._reply, first, round_
        )
        self._reply.release()
        if self._relays:
            data = self._body
        elif self._streams:
            data = stream_ending(self._plan, self._rounds, round_, self._reply, self._reader.ending)
        else:
            data = json_ending(self._plan, self._rounds, round_, self._reply, self._body)
        if any(block.think for block in round_.blocks) and not wants_results(round_):
            self._note(notes.CALL_DROPPED)
        withheld = [b for b in round_.blocks if b.hidden and self._reviews.is_guarded(b)]
        if any(block.kind != "text" or block.text().strip() for block in withheld):
            self._note(notes.CALL_WITHHELD)
        self._collect_thoughts()
        if refusal := summary.refusal_in(round_):
            reasoning = refusal.category == "reasoning_extraction"
            self._note(notes.REASONING_REFUSAL if reasoning else notes.REFUSAL)
        self._end_with(data, records)

    def _reply_is_broken(self, error: BrokenStream) -> None:
        if not self._relays:
            message = f"the upstream's reply is broken: {error}."
            self._round_failed(Failure.of(ApiError(502, message)))
        elif not self._is_unreadable:
            self._is_unreadable = self._usage_incomplete = True
            self._note(notes.REPLY_NOT_READ.format(error))

    def _round_failed(self, failure: Failure, accepted: bool = True) -> None:
        """Send the round again where that is safe, or end the turn."""
        first = self._state is State.READING_FIRST
        began = bool(self._reader.round.message)
        self._collect_thoughts()
        self._usage_incomplete |= began or accepted
        if first and not began and failure.rejects_thinking() and self._plan.drop_thinking():
            self._note(notes.THINKING_DROPPED)
            return self._next_round(NextRound(), State.FIRST_DUE)
        if first and not began and failure.rejects_markers() and self._plan.drop_markers():
            return self._next_round(NextRound(), State.FIRST_DUE)
        if not first and not began and failure.code() == "thread_not_found":
            return self._thread_lost(failure)
        # SDKs do not retry mid-stream, so the proxy does.
        if not first and self._may_retry(failure):
            self._retries += 1
            self._note(notes.RETRIED.format(failure.status))
            self._reply.next_round()
            return self._next_round(NextRound(failure.retry_after, 0.5 * self._retries))
        with suppress(BrokenStream):
            if self._reader.round.upstream_calls():  # the caller must learn that these ran
                self._reply.hide_calls()
                self._reader.flush()
            # An app may run a call as soon as it has it, so one that awaits its review stays back.
            elif failure.event and first and not self._reviews.may_yet_hold():
                self._reader.flush()
        self._end_with_error(failure)

    def _may_retry(self, failure: Failure) -> bool:
        """Not a round that has shown something, or in which the upstream may have run a tool."""
        if self._reply.round_has_shown or self._reader.round.upstream_calls():
            return False
        return failure.is_worth_a_retry(self._retries)

    def _thread_lost(self, failure: Failure) -> None:
        """The upstream did not store the hidden round that this one was to continue."""
        self._note(notes.THREAD_LOST)
        if self._transcript.leave_thread():
            return self._next_round(NextRound())
        if not self._streams or self._reply.is_blank():
            return self._end_with_error(failure)  # on this error, the SDKs send the whole history
        # Once a stream has begun they don't, so end it as paused and store no position for it.
        # The SDK then asks for the rest, gets `thread_not_found`, and sends the whole history.
        self._reply.release()
        records = remember.paused_records(self._plan, self._transcript, self._reply)
        self._end_with(paused_ending(self._plan, self._rounds), records)

    def _may_pass_unread(self, reply: Json, body: bytes) -> bool:
        """Whether a reply that is no message can't hold a think call, a thought or a guarded call.

        Some gateways send their errors, which may repeat the request, with status 200.
        """
        if self._plan.enforces and not reply.get("error"):
            return False
        return b'think"' not in body.lower() and not is_quoted(body, self._hidden_texts())

    def _hidden_texts(self) -> list[str]:
        blocks = [*self._plan.hidden, *self._transcript.hidden_blocks()]
        return [*self._thoughts, *(text for block in blocks for text in texts_in(block))]

    def _collect_thoughts(self) -> None:
        """The round's think calls, and in native mode its thinking summaries."""
        round_, native = self._reader.round, self._plan.injection.mode == "native"
        for block in round_.blocks:
            if not (block.think or (native and block.kind == "thinking")):
                continue
            with suppress(BrokenStream):  # keep the part that came before the damage
                block.value()
            if (text := block.text()) or block.think:
                source, cut = "tool" if block.think else "native", round_.cut_short(block)
                self._thoughts.append(text)
                self._actions.append(Thought(len(self._rounds), source, text, cut))
                if cut and block.think:
                    self._note(notes.TRUNCATED)

    def _next_round(self, end: NextRound, state: State = State.LATER_DUE) -> None:
        self._state = state
        self._send()
        self._actions.append(end)

    def _end_with(self, data: bytes, records: dict[bytes, bytes]) -> None:
        self._state = State.FINISHED
        # What is ready need not wait for the store, unless the app could act on it and hang up.
        if records and not self._reply.has_whole_call() and not self._relays:
            self._send()
        self._actions.append(Finished(self._output() + data, records, self._streams))

    def _end_with_error(self, failure: Failure) -> None:
        """Every error leaves through here."""
        if failure.relayed and failure.quotes(self._hidden_texts()):
            self._note(notes.ERROR_MASKED)
            failure = failure.masked()
        self._state = State.FAILED
        self._reply.release()
        self._actions.append(Failed(failure, self._output(), self._streams))

    def _send(self) -> None:
        # A thread's caller can recover from `thread_not_found` only before its stream begins.
        plan = self._plan
        if plan.thread == "continue" and plan.injection.may_hide_rounds and self._reply.is_blank():
            return
        if data := self._output():
            self._actions.append(Send(data))

    def _output(self) -> bytes:
        data = self._reply.take()
        if self._relays:
            is_all_ready = self._is_unreadable or self._state is State.FINISHED
            ready = max(0, len(self._unsent) - (0 if is_all_ready else self._reader.unready()))
            data = bytes(self._unsent[:ready])
            del self._unsent[:ready]
        return data if self._streams else b""

    def _note(self, text: str) -> None:
        self._actions.append(Note(text))

    def _take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions


def _is_silent(round_: Round) -> bool:
    """Whether it ended the turn with no words and no whole call. Models often do after a result."""
    if round_.stop_reason != "end_turn" or any(not call.unfinished() for call in round_.calls()):
        return False
    return not any(block.kind == "text" and block.text().strip() for block in round_.blocks)


def _can_be_told(round_: Round) -> bool:
    """Whether a user's message may follow the round, which is not so in the midst of a step."""
    if round_.stop_reason == "max_tokens":
        return round_.blocks[-1].kind in ("text", "tool_use")
    return not was_interrupted(round_)
