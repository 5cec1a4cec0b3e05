// One turn, in the order that it happened: what came in, the thoughts, the reply, and the cost.

import { arrange, badge, el, link } from "./dom.js";
import { armName, cost, count, dollars, joined, judgeCost, number, percent, policyName, seconds, thinkingCost, time } from "./format.js";
import { cutNote, data, folded, prose, spaced } from "./text.js";

const LONG_TEXT = 2500;
const LONG_CALL = 600;
const LONG_RESULT = 200;
/** A turn that has logged nothing for this long is taken to have died with its worker. */
const SILENCE_MS = 15 * 60_000;

/** How a turn that has no end yet is shown, by its `openState`. */
const OPEN = {
  running: ["open", "Unfinished", "No action is logged yet"],
  restarted: ["warn", "No end", "The proxy has restarted since. This turn was cut off, and its cost is unknown."],
  silent: ["warn", "No end", "Nothing more was logged. A crash may have cut this turn off, and its cost is unknown."],
};
/** What is in doubt about the link from a turn to the one before, as proxy/log/branches.py names it. */
const DOUBTS = {
  missing: "The turn before this one is not in this log. It may have expired, gone to another replica, or been changed by the app.",
  changed: "This turn has the same name, but may not follow the reply above. The app changed its history, or a turn was not read here.",
  after_failure: "The turn above failed, and this one does not build on it.",
};

/** In place of a tool's name, in a check of what the agent says. */
const REPLY = "(reply)";
/** What followed a stop, by the log's `next`. */
const AFTER_STOP = new Map([
  ["repeated", "Then the model made the same call again."],
  ["changed", "Then the model called it with other arguments."],
  ["dropped", "Then the model dropped the call."],
  ["gave_up", "Then the proxy gave up, and ended the turn."],
]);
const AFTER_STOPPED_REPLY = new Map([
  ...AFTER_STOP,
  ["repeated", "Then the model said the same again."],
  ["changed", "Then the model answered anew."],
  ["dropped", "Then the model went on without it."],
]);

/** `proxy` has the time `now` and when it `started`, in seconds. */
export function openState({ thoughts }, proxy) {
  const last = Date.parse(thoughts.at(-1).ts);
  if (proxy?.url && last < 1000 * proxy.started) return "restarted";
  return proxy && last < 1000 * proxy.now - SILENCE_MS ? "silent" : "running";
}

const step = (kind, label, ...body) =>
  el("div", `step ${kind}`, el("span", "label", label), el("div", "body", body));

/** `turn` has its `first` line, its `thoughts`, and its `state` or else its `end` and `figures`. */
export function drawTurn(turn, words, href) {
  const { node, first, end } = turn;
  turn.about = joined(first.route, policyOf(turn), first.model, end?.mode !== "off" && end?.mode, end?.arm && armName(end.arm));
  turn.aboutNode = el("p", "about", turn.about);
  turn.link = link(href, "id", time(first.ts), " ", el("span", "", words.highlight(first.id)));
  turn.link.title = "Link to this turn";
  const steps = [end && input(end, words), rounds(turn, words), ending(turn, words)];
  const trace = end?.trace_id && words.all.some((word) => end.trace_id.includes(word));
  const facts = end ? spending(end, turn.figures).map((text) => el("span", "", text)) : [];
  if (trace) facts.push(words.highlight(`trace ${end.trace_id}`));
  const doubt = turn.doubt && el("p", `notice doubt ${turn.doubt}`, DOUBTS[turn.doubt]);
  // What was drawn before stays in the page, with its focus, its scroll position and its selection.
  turn.steps ??= el("div", "steps");
  arrange(turn.steps, steps.flat(Infinity).filter(Boolean));
  arrange(node, [doubt, turn.aboutNode, turn.steps, el("div", "foot", el("p", "cost", facts), turn.link)].filter(Boolean));
}

/** A thought does not say which version of its policy it had. */
function policyOf({ first, end, figures }) {
  if (!end) return first.policy !== "none" && first.policy;
  return policyName(figures.refused_by_proxy ? "" : end.policy, end.policy_version ?? "");
}

function input({ content, tool_results: results, tool_errors: errors }, words) {
  if (content) return content.input.map((each) => part(each, words, each.role ?? "user"));
  const good = [...results];
  for (const name of errors) good.splice(good.indexOf(name), 1);
  return [
    good.length > 0 && step("", "Results of", names(good, words)),
    errors.length > 0 && step("bad failed", "Tool failed", names(errors, words)),
  ];
}

function rounds({ thoughts, end }, words) {
  const output = end?.content?.output ?? [];
  const last = Math.max(end?.rounds ?? 1, 1);
  // Each step has its round, and its place within the round. The sort keeps equals in order.
  const steps = [
    ...thoughts.map((each) => [each.round, each.source === "native" ? 0 : 2, keptThought(each, words)]),
    ...output.map((each) => [each.round ?? last + 1, each.type === "tool_call" ? 5 : 1, reply(each, end, words)]),
    ...objections(end).map((checks) => [checks[0].round, checks[0].outcome === "would_stop" ? 6 : 3, objection(checks, end, words)]),
    ...heldBeside(end).map((each) => [each.round, each.type === "text" ? 2 : 4, beside(each, words)]),
  ];
  return steps.sort((a, b) => a[0] - b[0] || a[1] - b[1]).map(([, , node]) => node);
}

/** The text and the call that end a turn of too many stops are of no round, and are not the model's. */
function reply(each, end, words) {
  const isOurs = gaveUp(end) && (each.round ?? Infinity) > end.rounds;
  if (!isOurs) return part(each, words, "assistant");
  if (each.type === "tool_call") return handOver(subject(each.name, each, words));
  return step("bad wide", "Gave up", el("div", "said", speech(each.text, words)), el("em", "", "The proxy said this, not the model."));
}

const gaveUp = (end) => end.guards.some(({ next }) => next === "gave_up");
const handOver = (call) => step("warn wide", "Handed over", call, el("em", "", "The proxy made this call, not the model."));

/** The checks that did not pass. Those that found the same about one call are together. */
function objections(end) {
  const failed = (end?.guards ?? []).filter(({ outcome }) => outcome !== "passed");
  return [...Map.groupBy(failed, ({ round, outcome, tool, call, call_id: id }) => JSON.stringify([round, outcome, tool, id ?? call])).values()];
}

/** What no guard objected to, but the app never got because its round was stopped or held. */
function heldBeside(end) {
  const isJudged = ({ id, round, type }) =>
    end.guards.some((each) => each.outcome !== "passed" && each.outcome !== "would_stop" && each.round === round && (type === "text" ? each.tool === REPLY : each.call_id === id));
  return (end?.withheld ?? []).filter((each) => !isJudged(each) && (each.type !== "text" || each.text));
}

function beside(each, words) {
  const fate = el("p", "fate", "The app never got this. It waited with the rest of its round.");
  return step("withheld wide", "Not sent", subject(each.name, each, words), fate);
}

/** A call or a reply. Its words are logged only with content. */
function subject(tool, made, words) {
  if (made?.type === "text" || tool === REPLY) {
    if (typeof made?.text !== "string") return el("em", "", "The agent's reply");
    return [made.text ? el("div", "said", speech(made.text, words)) : el("em", "", "A reply with no text"), cutNote(made)];
  }
  return [names([tool], words), made?.text && made.text !== "{}" && data(spaced(made.text), words, LONG_CALL), made && cutNote(made)];
}

/** A guard in watch mode lets the call through, so it must not look like one that stopped it. */
function objection(checks, end, words) {
  const [{ outcome, tool, call, next, round }] = checks;
  const reasons = checks.map(({ name, why, undecided, judge }) => {
    const price = judge && (judge.dollars === null ? "cost unknown" : dollars(judge.dollars));
    return el(
      "p",
      "why",
      "Guard ",
      el("strong", "", words.highlight(name)),
      undecided ? " could not decide: " : ": ",
      why ? words.highlight(why) : el("em", "", "the reason was not logged"),
      judge && el("small", "", joined(`Judged by ${judge.model}`, price, seconds(judge.ms))),
    );
  });
  const made = subject(tool, call, words);
  const [noun, after] = tool === REPLY ? ["reply", AFTER_STOPPED_REPLY] : ["call", AFTER_STOP];
  const then = after.get(next) ?? "The turn ended before the model went on.";
  if (outcome === "stopped") return step("stop wide", "Stopped", made, reasons, el("p", "fate", `The app never got this ${noun}. ${then}`));
  if (outcome === "held") {
    const by = ["Held for a second look by ", el("strong", "", words.highlight(checks[0].name)), `, which is no broken rule. ${then}`];
    return step("held wide", "Held", made, el("p", "fate", by));
  }
  const wasHeld = end.round_details[round - 1]?.hidden || end.guards.some((each) => each.round === round && ["stopped", "held"].includes(each.outcome));
  const fate = wasHeld ? "This guard only watches. Something else held this round back." : "Not stopped: this guard only watches.";
  return step("watched wide", ["Would stop", el("small", "", "watch mode")], el("p", "fate", fate), made, reasons);
}

/** By a thought's line: its `node`, and the `words` that it was drawn for. */
const drawn = new WeakMap();

/** A turn is drawn again for each new line, which must not fold a thought that is being read. */
function keptThought(line, words) {
  if (drawn.get(line)?.words !== words) drawn.set(line, { words, node: thought(line, words) });
  return drawn.get(line).node;
}

function thought({ thought: text, source, truncated }, words) {
  const absent = el("em", "", text === null ? "Not logged" : "Empty");
  return step(
    "thinking wide",
    source === "native" ? ["Thinking", el("small", "", "native")] : "Thought",
    el("div", "thought said", text ? speech(text, words) : absent),
    truncated && badge("warn", "Cut short"),
  );
}

function part(each, words, role) {
  const { type, name, text } = each;
  const named = name && names([name], words);
  if (type === "tool_call") {
    return step("good wide", "Called", subject(name ?? "", each, words));
  }
  if (type === "tool_result") {
    const [kind, label] = each.is_error ? ["bad failed wide", "Tool failed"] : ["wide", "Result"];
    return step(kind, label, named, text ? data(text, words, LONG_RESULT) : el("em", "", "No text"), cutNote(each));
  }
  const [kind, label] = { user: ["user", "User"], assistant: ["agent", "Agent"] }[role] ?? ["", "System"];
  if (type !== "text") return step(kind, label, badge("", type), name && words.highlight(name), el("em", "", "not stored"));
  return step(`${kind} wide`, label, el("div", "said", speech(text ?? "", words)), cutNote(each));
}

function speech(text, words) {
  const whole = () => prose(text, words);
  return text.length > LONG_TEXT ? folded(text, words, "", whole) : whole();
}

function ending({ end, state }, words) {
  if (!end) {
    const [kind, label, why] = OPEN[state];
    return step(kind, label, el("em", "", why));
  }
  // A text that was held back has a step of its own, which says more than its note.
  const isDrawn = (note) => note.startsWith("draft_hidden:") && end.withheld.some(({ type, text }) => type === "text" && text);
  return [outcome(end, words), end.notes.filter((note) => !isDrawn(note)).map((note) => step("warn wide", "Note", words.highlight(note)))];
}

/** How the turn ended, unless its content has already said so. */
function outcome(end, words) {
  const { error, refusal, stop_reason: stop } = end;
  const why = (...details) => words.highlight(details.filter(Boolean).join(": "));
  const isShown = end.content?.output.length > 0;
  if (error) return step("bad failed", `Error ${error.status ?? ""}`.trim(), why(error.type, error.message));
  if (refusal || stop === "refusal") return step("bad failed", "Refused", why(refusal?.category, refusal?.explanation));
  if (gaveUp(end)) {
    const call = end.tool_calls.length > 0 && handOver(names(end.tool_calls, words));
    return !isShown && [step("bad", "Gave up", "The proxy replied with the guards' give_up text"), call];
  }
  if (stop === "max_tokens") return step("warn", "Cut off", "The reply ran out of tokens");
  if (end.tool_calls.length || stop === "tool_use") return !isShown && step("good", "Called", names(end.tool_calls, words));
  if (stop === "end_turn" || stop === "stop_sequence") {
    return !isShown && step("good", "Replied", end.content && el("em", "", "with no text"));
  }
  if (stop === null) return !isShown && step("", "Passed on", el("em", "", "The proxy did not read this turn."));
  return step(stop === "pause_turn" ? "" : "warn", stop === "pause_turn" ? "Paused" : "Ended", why(stop));
}

const names = (tools, words) => tools.map((name) => el("code", "", words.highlight(name)));

function spending({ usage, timings, ...end }, figures) {
  const sent = figures.tokens - (usage?.output_tokens ?? 0);
  const cached = usage?.cache_read_input_tokens;
  const passed = end.guards.filter(({ outcome }) => outcome === "passed").length;
  const isPriced = figures.dollars > 0;
  return [
    isPriced && cost(figures),
    figures.tokens > 0 && `${number(sent)} in${cached ? ` (${percent(cached / sent)} cached)` : ""}, ${number(usage.output_tokens)} out`,
    figures.tokens_unknown && (figures.tokens ? "more may have been billed" : "tokens unknown"),
    seconds(timings.total_ms),
    end.rounds > 1 && count(end.rounds, "round"),
    figures.thinking_dollars > 0 && `thinking ${thinkingCost(figures)}`,
    end.hidden_rounds && `hidden: ${count(figures.hidden_tokens, "token")}, ${seconds(timings.hidden_ms)}`,
    figures.stopped && "a stopped round is hidden, but is not thinking",
    passed > 0 && `${count(passed, "guard check")} passed`,
    figures.judge_calls && `judges ${judgeCost(figures)}`,
    figures.native_tokens && `native thinking: ${count(figures.native_tokens, "token")}`,
    figures.native_tokens_unknown && "native thinking: tokens not reported",
    end.restored && `${count(end.restored, "round")} restored`,
  ].filter(Boolean);
}
