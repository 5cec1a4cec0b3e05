"""Join records that each hold one request and its response into the conversations they were.

A request repeats all that came before it, so only its response is new, and only that is judged.
"""

from collections import defaultdict
from hashlib import sha256
from typing import Any

from proxy.core.wire.blocks import squash
from proxy.core.wire.codec import Json, WrongShape, dumps
from proxy.errors import UserError
from proxy.lab.backtest.messages import converted, fields_of, is_message, unwrapped

_REQUESTS = ("request", "input")
_RESPONSES = ("response", "output")
_NAMES = ("conversationid", "conversation", "sessionid", "threadid")
_SETTINGS = ("model", "tools", "metadata", "time")


def messages_in(record: Json) -> list[Any] | None:
    """The messages of a conversation, or of a request. None if the record has neither."""
    for holder in (record, *(fields_of(record.get(key)) for key in _REQUESTS)):
        for key in ("messages", "traj", "input"):
            if type(holder.get(key)) is list:
                return list(holder[key])
    return _response(record) or None


def is_request(record: Json) -> bool:
    """If not, it is a whole conversation, which may have an `output` of some other kind."""
    asked, answer = messages_in(record) or [], _response(record)
    if not any(key in record for key in _RESPONSES) or asked == answer:
        return False
    has_ended = bool(asked) and unwrapped(asked[-1]).get("role") == "assistant"
    return "response" in record or answer is not None or not has_ended


def unread_reply(record: Json) -> str | None:
    """The field in which a record keeps its response, if that is not a usual one."""
    if any(key in record for key in _RESPONSES):
        return None
    for name, value in record.items():
        is_reply = unwrapped(value).get("role") == "assistant" and value not in record["messages"]
        choices = value if name == "choices" else fields_of(value).get("choices")
        if is_reply or (type(choices) is list and any("message" in fields_of(c) for c in choices)):
            return name
    return None


def joined(records: list[tuple[Json, str]]) -> list[tuple[Json, str]]:
    """Each conversation's fields and place, given those of its requests in any order."""
    conversations: list[tuple[Json, str]] = []
    #: The conversations that a later request may go on with, by their name and their digest.
    waiting: dict[tuple[str, bytes], list[Json]] = defaultdict(list)
    for record, where in sorted(records, key=lambda each: len(each[0]["messages"])):
        name = next((str(record[key]) for key in _NAMES if record.get(key)), "")
        try:
            asked, answer = _exchange(record)
            replies = [at for at, each in enumerate(asked, 1) if converted(each)[0] == "assistant"]
            follows = _digest(asked[: max(replies, default=0)])
            # After a failure, the app sends the same request again.
            ends_in = _digest(asked + answer) if answer else follows
        except WrongShape as error:
            raise UserError(f"{where}: in a record of a request and response, {error}.") from None
        if asked and waiting[name, follows]:
            conversation = waiting[name, follows].pop(0)
            asked = [each | {"judge": False} for each in asked]
            asked[0]["after"] = 0
        else:
            conversation = record | {"messages": []} | ({"id": name} if name else {})
            conversations.append((conversation, where))
        # Each request has settings of its own, and a label may come with any.
        setting = {key: record[key] for key in _SETTINGS if key in record}
        conversation["messages"] += asked + [setting | each | {"where": where} for each in answer]
        conversation |= {key: record[key] for key in ("success", "expect") if key in record}
        waiting[name, ends_in].append(conversation)
    return conversations


def _exchange(record: Json) -> tuple[list[Json], list[Json]]:
    """The request's messages and the new ones, `unwrapped`."""
    answer = _response(record)
    if answer is None:
        raise WrongShape("the response is not a message")
    asked, answer = [*map(unwrapped, record["messages"])], [*map(unwrapped, answer)]
    if _digest(answer[: len(asked)]) == _digest(asked):  # an agent returns the whole conversation
        return asked, answer[len(asked) :]
    return asked, answer


def _response(record: Json) -> list[Any] | None:
    """Its messages. There are none if the request failed, and None if it has an unknown shape."""
    response = next((record[key] for key in _RESPONSES if key in record), None)
    fields = fields_of(response)
    if not response or fields.get("error"):
        return []
    if type(fields.get("choices")) is list:
        return [fields_of(choice).get("message") for choice in fields["choices"][:1]]
    if type(fields.get("messages")) is list:
        return list(fields["messages"])
    if is_message(response):
        return [response]
    if type(response) is list and all(map(is_message, response)):
        return response
    content = fields.get("content") if fields else response
    return [fields | {"role": "assistant", "content": content}] if content else None


def _digest(messages: list[Json]) -> bytes:
    """The same for a history however its app writes it out again."""
    digest = sha256()
    for message in messages:
        role, blocks = converted(message)
        for block in blocks if role != "system" else ():
            if block["type"] == "text":
                digest.update(squash(block["text"]))
            elif block["type"] == "tool_use":
                digest.update(dumps([block.get("id"), block["name"]]))
    return digest.digest()
