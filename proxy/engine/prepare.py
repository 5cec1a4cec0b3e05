"""From a request to its plan: find the earlier hidden rounds, restore them, and inject."""

from proxy.core.history import planning, records, threads
from proxy.core.history.find import Found, find, signed_version
from proxy.core.history.keys import History, seen_key
from proxy.core.history.plan import Plan
from proxy.core.history.survey import Options, survey_request
from proxy.core.policy.prompt import Policy
from proxy.core.wire import notes
from proxy.core.wire.errors import ApiError
from proxy.core.wire.request import TOO_DEEP, Request
from proxy.engine.storage import Records
from proxy.engine.work import compute


async def prepare(request: Request, options: Options, storage: Records) -> Plan:
    """Raises `WrongShape` for a body to pass on unchanged, and `ApiError` for one to refuse."""
    try:
        return await _prepare(request, options, storage)
    # Most of a request is decoded only when it is needed, so these can come at any step.
    except RecursionError:
        raise ApiError(400, TOO_DEEP) from None
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None


async def _prepare(request: Request, options: Options, storage: Records) -> Plan:
    size = request.size
    if (message_id := threads.continued_id(request)) and options.think != "off":
        key = records.thread_key(options.owner, message_id)
        position = threads.position(await _get_one(storage, key))
        return await compute(size, planning.plan_continuation, request, options, position)

    survey = await compute(size, survey_request, request, options)
    if survey.mode == "off":
        return await compute(size, planning.plan_unchanged, survey)

    found, policy = Found(), options.policy
    if survey.history.echoes:
        found = await _find(survey.history, storage, size)
        policy = await _signed_policy(found, survey.mode, policy, storage)
    return await compute(size, planning.plan_turn, survey, found, policy)


async def _find(history: History, storage: Records, size: int) -> Found:
    """One look-up, unless a key rests on a call that was not made here and must be made anew."""
    stored = await storage.get(history.keys() + history.anchors)
    if stored is not None and not all(anchor in stored for anchor in history.anchors):
        seen = await storage.get([seen_key(echo.call) for echo in history.echoes if echo.call])
        await compute(size, history.link, seen or ())
        stored = await storage.get(history.keys())
    return await compute(size, find, history.echoes, stored or {})


async def _signed_policy(found: Found, mode: str, policy: Policy, storage: Records) -> Policy:
    """The policy to inject: an earlier version of it, if the history's signatures need that."""
    if not (version := signed_version(found, mode, policy)):
        return policy
    stored = await _get_one(storage, records.policy_key(policy.name, version))
    kept = records.decode(stored, records.PolicyRecord)
    found.notes.append(notes.POLICY_PINNED if kept else notes.POLICY_LOST)
    return kept.policy if kept else policy


async def _get_one(storage: Records, key: bytes) -> bytes:
    return (await storage.get([key]) or {}).get(key, b"")
