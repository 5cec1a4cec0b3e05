"""A guard's question, sent to a model on the turn's own route, with the turn's own credential."""

import asyncio
import random
import re
from dataclasses import replace

from proxy.config.schema import MB
from proxy.core.policy import models
from proxy.core.policy.guards import Guards
from proxy.core.turn.entry import JudgeCall
from proxy.core.wire.codec import Json, dumps, loads_or_none
from proxy.core.wire.errors import ApiError, Failure
from proxy.core.wire.request import Request
from proxy.guards.judge import NoVerdict
from proxy.log.cost import judge_cost
from proxy.prices import Prices
from proxy.server import Services, credentials, upstream
from proxy.server.exchange import Exchange, Headers
from proxy.server.outgoing import Outgoing, request_id

#: The judge's request is for the same user, is served in the same region, and has the same payer.
_PASSED_ON = ("metadata", "inference_geo", "billing_policy", "user_profile_id", "anthropic_version")
#: These were about the caller's body, or say that Claude Code wrote it.
_NOT_PASSED_ON = re.compile(r"content-encoding|idempotency-key|x-app|x-claude-code-.*", re.I)
_SUBSCRIPTION = (
    "a Claude subscription is for Claude Code's own requests, so it can't be used for a judge. "
    "Use an API key. If the token is a federated one, set federated_tokens = true in the guards"
)
_NO_REGION = (
    "the request has inference_geo, which the judge's model, {}, does not take. "
    "Give the guard a model of Claude 4.6 or later"
)


class Judge:
    """Make it before the request is planned, which adds to it and then lets go of it."""

    def __init__(
        self,
        guards: Guards,
        request: Request,
        outgoing: Outgoing,
        exchange: Exchange,
        services: Services,
    ) -> None:
        self._guards = guards
        self._model = request.model
        self._fields = {key: request.fields[key] for key in _PASSED_ON if key in request.fields}
        self._outgoing = outgoing
        self._exchange = exchange
        self._services = services

    async def ask(self, fields: Json, asked: JudgeCall) -> Json:
        """The judge's reply. Raises `NoVerdict`."""
        asked.model = asked.model or self._model
        if problem := self._why_not(asked.model):
            self._services.settings.warn_once(f"route {self._outgoing.route.name}: {problem}.")
            raise NoVerdict(problem)
        fields = self._fields | fields
        if models.describe(asked.model, self._exchange.config.model_table).thinking == "default":
            # At its usual effort, such a model may think until `max_tokens` leaves no verdict.
            fields["output_config"] = {"effort": "low"}
        reply = loads_or_none(await self._send_until_answered(fields, asked))
        if type(reply) is not dict:
            raise NoVerdict("the judge's reply is not a message")
        if type(usage := reply.get("usage")) is dict:
            asked.usage = usage
            turn = self._exchange.journal.entry
            # The first look-up of a price loads the price list, which takes a third of a second.
            prices = Prices(self._exchange.config.prices)
            asked.dollars = (await asyncio.to_thread(judge_cost, turn, asked, prices)).exact
        return reply

    def _why_not(self, model: str) -> str:
        """Why the question can't be sent, if it can't."""
        headers = self._outgoing.headers
        # A federated token looks just like a subscription's, so only the operator can tell.
        has_token = any(key.startswith("sk-ant-oat") for key in credentials.presented(headers))
        is_federated = self._guards.federated_tokens and "x-claude-code-session-id" not in headers
        if has_token and not is_federated:
            return _SUBSCRIPTION
        # To leave the region out would send the conversation where its owner has said not to.
        has_region = dumps(self._fields.get("inference_geo")) != b"null"
        if has_region and model != self._model and (0, 0) < models.version_of(model) < (4, 6):
            return _NO_REGION.format(model)
        return ""

    async def _send_until_answered(self, fields: Json, asked: JudgeCall) -> bytes:
        retries = 0
        while isinstance(answer := await self._try(fields, asked), Failure):
            if not answer.is_worth_a_retry(retries):
                reason = str(answer.error()["message"])[:300].rstrip(".")
                raise NoVerdict(f"the judge's request failed with {answer.status}: {reason}")
            retries += 1
            await asyncio.sleep(answer.retry_after + random.uniform(0.25, 0.5) * retries)
        return answer

    async def _try(self, fields: Json, asked: JudgeCall) -> bytes | Failure:
        try:
            return await self._send(fields, asked)
        except upstream.ERRORS as error:
            return Failure.of(upstream.to_error(error, self._outgoing.route))
        except ApiError as error:  # it could not be signed
            return Failure.of(error)

    async def _send(self, fields: Json, asked: JudgeCall) -> bytes | Failure:
        exchange, main = self._exchange, self._outgoing
        target, fields = exchange.endpoint.side_request(main.target, asked.model, fields)
        outgoing = replace(main, target=target, headers=_own_headers(main.headers))
        body = dumps(fields)
        if outgoing.aws_service:
            await outgoing.sign(self._services.signer, body, exchange.secrets)
        response = await self._services.upstreams.send(outgoing, body, decompress=True)
        reply = b""
        try:
            asked.request_id = request_id(response.headers)
            while chunk := await response.content.readany():
                reply += chunk
                if len(reply) > MB:
                    raise NoVerdict("the judge's reply is far too long")
        finally:
            response.close()
        if response.status < 300:
            return reply
        error = exchange.endpoint.read_error(response.status, outgoing.conceal(reply))
        headers = response.headers
        retry, wait = headers.get("x-should-retry"), upstream.retry_after(headers)
        return Failure.from_status(response.status, error, retry, wait)


def _own_headers(given: Headers) -> Headers:
    """The caller's headers, changed so that the question does not pass for one of its client's."""
    headers = Headers(each for each in given.items() if not _NOT_PASSED_ON.fullmatch(each[0]))
    asked = ",".join(headers.popall("anthropic-beta", ())).replace(",", " ").split()
    if betas := [beta for beta in asked if not beta.startswith("claude-code-")]:
        headers["anthropic-beta"] = ",".join(betas)
    headers.update({"Accept": "application/json", "User-Agent": "think-proxy"})
    return headers
