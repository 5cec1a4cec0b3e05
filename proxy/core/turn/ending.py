"""The end of a reply that was put together from rounds, as JSON or as a stream's last frames."""

from proxy.core.policy.inject import Injection
from proxy.core.wire import sse, usage
from proxy.core.wire.codec import Json, dumps
from proxy.core.wire.rounds import Round, content_of, delta_of

_IN_DELTA = ("stop_reason", "stop_sequence", "stop_details", "container")


def changes(rounds: list[Round], style: str) -> Json:
    """The fields in which a turn of several rounds differs from its last round."""
    replies = [round_ for round_ in rounds if round_.message]
    fields: Json = {"usage": usage.reported([round_.usage for round_ in replies], style)}
    for round_ in replies:
        if round_.message.get("container"):
            fields["container"] = round_.message["container"]
    return fields


def message(
    first: Round, last: Round, content: list[Json], changed: Json, added: Injection
) -> bytes:
    """It has the first round's id, as a stream must."""
    body = last.message | changed | {"id": first.message.get("id"), "content": content}
    if body.get("incomplete_content"):
        body["incomplete_content"] = [
            {**block, "thinking": ""} if added.blanks and "thinking" in block else block
            for block in content_of(body, "incomplete_content")
            if not added.is_think(block)
        ]
    return dumps(body)


def frames(last: Round, changed: Json) -> bytes:
    final, event = last.message | changed, last.delta.data if last.delta else {}
    delta = delta_of(event) | {key: final[key] for key in _IN_DELTA if key in final}
    event = {"type": "message_delta", **event, "delta": delta, "usage": final["usage"]}
    return sse.encode(event, "message_delta") + sse.encode({"type": "message_stop"})
