// What a turn can be picked out by. One row here gives a filter, a badge and a way to step through
// such turns. `key` is the name of a figure, as proxy/viewer/overview.py gives it to the page.
// A row of the list has only the figures that are in `BADGES`, in proxy/viewer/conversations.py.

import * as address from "./address.js";
import { count } from "./format.js";

/**
 * `choice` is its name in the menu. One with a `colour` is a badge, and one that `fails` is a failure.
 * One with a `check` goes by the guards' checks, so that choosing a guard narrows it.
 */
export const KINDS = [
  { key: "any", figure: "failed", choice: "Anything failed", noun: "failed turn" },
  { key: "error", choice: "Errors", noun: "error", colour: "bad", fails: true },
  { key: "refusal", choice: "Refusals", noun: "refusal", colour: "bad", fails: true },
  { key: "error_or_refusal", choice: "Errors or refusals", noun: "failed turn", has: (f) => f.error + f.refusal },
  { key: "tool_error", choice: "Failed tools", noun: "failed tool", colour: "bad", fails: true },
  { key: "rounds_lost", choice: "Lost rounds", noun: "lost round", colour: "warn", fails: true },
  { key: "rejected", choice: "Rejected calls", noun: "rejected call" },
  { key: "broke_rule", choice: "Broke a guard's rule", noun: "rule-breaking turn", check: (c) => ["stopped", "would_stop"].includes(c.outcome) },
  { key: "stopped", choice: "Stopped by a guard", noun: "guarded turn", colour: "stop", badge: "stopped in", check: (c) => c.outcome === "stopped" },
  { key: "would_stop", choice: "Would stop (watch)", noun: "watched turn", colour: "watched", badge: "would stop in", check: (c) => c.outcome === "would_stop" },
  { key: "held", choice: "Held for a second look", noun: "guarded turn", colour: "held", badge: "held in", check: (c) => c.outcome === "held" },
  { key: "guard_undecided", choice: "Guard undecided", noun: "guarded turn", check: (c) => c.undecided },
  { key: "guard_repeated", choice: "Stopped or held, then repeated", noun: "guarded turn", check: (c) => c.next === "repeated" },
  { key: "guard_changed", choice: "Stopped or held, then changed", noun: "guarded turn", check: (c) => c.next === "changed" },
  { key: "guard_dropped", choice: "Stopped or held, then dropped", noun: "guarded turn", check: (c) => c.next === "dropped" },
  { key: "gave_up", choice: "Stopped, then gave up", noun: "guarded turn", colour: "bad", badge: "gave up in", check: (c) => c.next === "gave_up" },
  { key: "handed_over", choice: "Handed over", noun: "hand-over", colour: "warn" },
  { key: "guard_passed", choice: "Passed a guard", noun: "guarded turn", check: (c) => c.outcome === "passed" },
  { key: "with_thought", choice: "With a thought", noun: "thinking turn" },
  { key: "dollars_unknown", choice: "Cost unknown", noun: "unpriced turn" },
].map((kind) => ({ figure: kind.key, ...kind }));

export const kindOf = (key) => KINDS.find((kind) => kind.key === key);

/** Whether a turn is of this kind. With the name of a `guard`, only that one's checks count. */
export function isOfKind({ end, figures }, { figure, has, check }, guard) {
  if (!end) return false;
  if (check) return end.guards.some((each) => (!guard || each.name === guard) && check(each));
  return (has ? has(figures) : figures[figure]) > 0;
}

/** The badges that these figures earn, each with its `text`. */
export const badgesIn = (figures) =>
  KINDS.filter((kind) => kind.colour && figures[kind.figure]).map((kind) => ({
    ...kind,
    text: kind.badge ? `${kind.badge} ${count(figures[kind.figure], "turn")}` : count(figures[kind.figure], kind.noun),
  }));

/** The address of the conversations behind a figure that counts the kind `key`. Null if there are none. */
export function behind(figures, key, filters = {}) {
  return !key || figures[kindOf(key).figure] > 0 ? address.listOf({ ...filters, trouble: key }) : null;
}
