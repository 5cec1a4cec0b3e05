"""Every note that the proxy leaves, in `x-think-note` and the log, as `code: explanation`."""

NOT_UNDERSTOOD = "not_understood: the body went upstream unchanged, because {}"
REPLY_NOT_READ = "reply_not_read: the reply went on unchanged, though {}"
NO_TOOLS = "no_tools: skipped, because the route has only_with_tools and the request has no tools"
OWN_TOOL = "own_think_tool: the caller has a tool named think, so only the prompt was added"
FORCED_CHOICE = "forced_choice: the model cannot think, because tool_choice rules the tool out"
NO_THINKING = "no_native_thinking: only the prompt was added, because {}"
NO_NATIVE_FORM = "no_native_form: the policy speaks of the think tool but has no native form"
POLICY_PINNED = "policy_pinned: signed thinking keeps the policy version that it was signed under"
POLICY_LOST = "policy_lost: the policy version that signed this history is no longer stored"
THREAD_FIXED = "thread_settings: a thread keeps the mode and policy that it was created with"
ROUNDS_LEFT_OUT = "rounds_left_out: earlier think calls were not restored: the tool is not in use"
_ROUNDS_LOST = "rounds_lost: earlier hidden rounds were not restored. "
OTHER_CREDENTIAL = _ROUNDS_LOST + (
    "They were stored under another credential. If this caller's token was refreshed, set the "
    "route's owner to header:NAME, with a header that names each caller"
)
OTHER_OWNER = _ROUNDS_LOST + (
    "They were stored under another owner. Keep a conversation on one route, with one value of "
    "any owner header"
)
REPEATED_WORDS = _ROUNDS_LOST + (
    "The caller rewrote the history, and two of its replies have the same words. Send earlier "
    "messages back unchanged"
)
PLACE_SHARED = _ROUNDS_LOST + (
    "The history before a reply has changed, and another reply has the same words in the same place"
)
RELAYED_ONLY = "relayed_only: this call got no thinking, because {}"
OTHER_ARM = (
    "rounds_left_out: a reply with the same words was thought out under another policy or mode. "
    "To switch midway and keep such rounds, send x-think-conversation"
)
OTHER_HISTORY = (
    "rounds_left_out: a reply begins with the words of a stored one, but follows another history, "
    "so it may be another customer's. Give each customer its own x-think-conversation"
)
OTHER_QUESTION = (
    "rounds_left_out: a reply has the words of a stored one, but answers another question, so it "
    "may be another customer's. Send each customer's own metadata.user_id"
)
SHARED_BEFORE = (
    "rounds_left_out: a reply was stored before the proxy knew this gateway's key, so its rounds "
    "may be another caller's"
)
EDITED = "reply_edited: the caller changed an earlier reply, and its version was kept"
HIDDEN_THINKING = "hidden_thinking_dropped: the caller dropped thinking, so the hidden went too"
THINKING_DROPPED = "thinking_dropped: the upstream rejected earlier thinking blocks; they stay out"
_NO_ARM = "no_arm: this request stays out of the split, because "
SPLIT_UNNAMED = _NO_ARM + "it has neither x-think-conversation nor metadata.user_id"
SPLIT_OVERRIDDEN = _NO_ARM + "a header picks its mode or policy"
SPLIT_OLD_THREAD = _NO_ARM + "it continues a thread that has no arm"
SPLIT_UNREAD = _NO_ARM + "its body is not understood"
SPLIT_POLICY_GONE = _NO_ARM + "the policy of its arm, {}, is gone"
ARM_NOT_KEPT = "arm_not_kept: the hash chose the arm, because the store failed: {}"
STORE_READ = "store_read_failed: earlier hidden rounds were not restored: {}"
STORE_WRITE = "store_write_failed: this turn's hidden rounds may not be restored: {}"
NOT_STORED = (
    "rounds_not_stored: the reply was cut off after a whole call, so its thoughts may not be "
    "restored. Read a stream to its end"
)
RESENT = "request_resent: the upstream closed a kept connection, so the request was sent again"
LOG_WRITE = "log_write_failed: a line of the log was lost: {}"
REDACT_FAILED = "redact_failed: a text was kept out of the log, because {}"
BROKEN_EDIT = (
    "broken_edit: the config, policy or guards file is broken; its last good version is in use"
)
BAD_RECORD = "bad_record: a stored record is damaged or from a later release, and was skipped"
ROUND_CAP = "round_cap: the model reached max_rounds and was told to act"
TRUNCATED = "thought_truncated: a thought was cut short"
EMPTY_ROUND = "empty_round_dropped: the model ended with nothing to show and was asked again"
DRAFT_HIDDEN = "draft_hidden: text that came with a thought or a held call was held back"
CALL_DROPPED = "think_call_dropped: a think call that asked for no result is not kept in history"
RETRIED = "round_retried: a later round failed with status {} and was sent again"
THREAD_LOST = "thread_lost: the upstream did not keep a hidden round, so the history is sent again"
GAVE_UP = "gave_up: guards stopped the model's calls, so the turn ended with the give_up text"
CALL_WITHHELD = "call_withheld: a guarded call had not passed, and its round could not be answered"
NOT_GUARDED = "not_guarded: {}"
GUARD_MISTAKE = "guard_mistake: {}"
GLOB_UNMATCHED = "glob_unmatched: {} matches none of this request's tools"
ERROR_MASKED = "error_masked: the upstream's error quoted a thought, so its message was replaced"
REFUSAL = "refusal: the model declined, and the refusal was relayed as it is"
REASONING_REFUSAL = (
    "refusal: the model declined to write out its reasoning, and the refusal was relayed as it "
    "is. Thinking summaries (x-think: native) are the supported way to see how it reasons"
)
