// Building and formatting. Text from the log only ever becomes a text node.

export const $ = (id) => document.getElementById(id);

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter(Boolean));
  return node;
}

const pattern = (phrase) => new RegExp(`(${phrase.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");

/** A span of `text` with each occurrence of `phrase` marked. */
export function marked(text, phrase) {
  const span = el("span");
  const parts = phrase ? text.split(pattern(phrase), 2001) : [text];
  const rest = text.slice(parts.join("").length);
  span.append(...parts.map((part, index) => (index % 2 ? el("mark", "", part) : part)), rest);
  return span;
}

/** A short stretch of `text`, from just before `phrase` if it is there. */
export function excerpt(text, phrase) {
  const at = phrase ? text.search(pattern(phrase)) : 0;
  const start = at > 40 ? at - 30 + text.slice(at - 30, at).search(/\s|$/) : 0;
  return (start ? "…" : "") + text.slice(start, start + 240);
}

const DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });

export const number = new Intl.NumberFormat("en").format;
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const seconds = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const nameOf = (conversation) => conversation || "(no conversation)";

export function time(ts) {
  const date = new Date(ts);
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? "" : `${DAY.format(date)}, `;
  const node = el("time", "", day + date.toTimeString().slice(0, 8));
  node.dateTime = node.title = ts;
  return node;
}

/** What a turn ended with: its kind, a label, and the details. */
export function outcome(turn) {
  const { error, refusal, stop_reason: stop } = turn;
  if (error) return ["bad", `Error ${error.status ?? ""}`.trim(), [error.type, error.message]];
  if (refusal || stop === "refusal") return ["bad", "Refused", [refusal?.category, refusal?.explanation]];
  if (turn.tool_calls.length) return ["good", "Called", turn.tool_calls];
  if (stop === "end_turn" || stop === "stop_sequence") return ["good", "Replied", []];
  if (stop === "max_tokens") return ["warn", "Ran out of tokens", []];
  return ["warn", "Stopped", [stop]];
}
