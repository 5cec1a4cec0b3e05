"""`--ask`: put the guards' questions to models, through their routes, and keep the bill."""

import asyncio
from collections.abc import Iterable
from functools import partial

from proxy.config import Config
from proxy.core.policy.guards import Guards
from proxy.core.turn.entry import JudgeCall
from proxy.core.wire.codec import Json
from proxy.errors import UserError
from proxy.guards.judge import NoVerdict
from proxy.guards.reviewer import AskModel
from proxy.lab.backtest import Bill, Message, Recording
from proxy.lab.backtest.run import Options, Trial
from proxy.lab.compare.trial import spending_of_answer
from proxy.lab.draft.author import Answer, Author, NoAnswer, Refused, TooLong
from proxy.prices import Dollars, Prices


class Judges:
    """Making it checks each model, route and key that will be needed, for free.

    A guard's own model comes first, then `model`, and then the one that made the call.
    """

    def __init__(
        self,
        config: Config,
        guards: Guards,
        recordings: Iterable[Recording],
        model: str,
        route: str,
    ) -> None:
        self._model = model
        self._prices = Prices(config.prices)
        self._answers: list[tuple[Author, Answer]] = []
        self.authors: dict[str, Author] = {}
        for recording in recordings:
            for reply in recording.replies:
                covering = Trial(guards, reply, Options()).covering.values()
                asking = [guard for each in covering for guard in each if guard.ask]
                for name in {guard.model or model or reply.setting.model for guard in asking}:
                    if not name:
                        problem = f"{recording.source} does not say which model made its calls"
                        raise UserError(f"--ask: {problem}. Name a judge with --model.")
                    if name not in self.authors:
                        self.authors[name] = Author(config, name, route)

    def for_reply(self, reply: Message) -> AskModel:
        return partial(self._ask, self._model or reply.setting.model or "")

    def bill(self) -> Bill:
        bill = Bill(requests=len(self._answers))
        for author, answer in self._answers:
            turn = answer.as_turn(author.model)
            assert turn.usage
            bill.input_tokens += turn.usage.all_input
            bill.output_tokens += turn.usage.output_tokens
            cost = spending_of_answer(turn, self._prices).dollars
            bill.dollars += Dollars(cost.known, cost.complete and not answer.broke_off)
        return bill

    async def _ask(self, usual_model: str, fields: Json, asked: JudgeCall) -> Json:
        author = self.authors[asked.model or usual_model]
        text = await asyncio.to_thread(self._answer, author, fields)
        return {"content": text}

    def _answer(self, author: Author, fields: Json) -> str:
        """Its thread runs on after a timeout, so an answer that comes too late is on the bill."""
        [message] = fields["messages"]
        try:
            answer = author.ask(
                message["content"], system=fields["system"], max_tokens=fields["max_tokens"]
            )
        except NoAnswer as error:
            if error.partial.usage:
                self._answers.append((author, error.partial))
            if isinstance(error, TooLong):
                raise NoVerdict("the judge's answer was cut off") from None
            if isinstance(error, Refused):
                raise NoVerdict("the judge declined to answer") from None
            if not self._answers:  # a wrong key or model would fail every question
                raise UserError(f"--ask: {error}") from None
            raise NoVerdict(str(error)) from None
        self._answers.append((author, answer))
        return answer.text
