// Numbers, times and names, as the page writes them. What is unknown is never written as zero.

import { el, isolated } from "./dom.js";

const DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });
const money = (digits) =>
  new Intl.NumberFormat("en", { style: "currency", currency: "USD", minimumFractionDigits: digits, roundingMode: "halfEven" });
const [CENTS, SMALL_CHANGE] = [money(2), money(4)];

export const number = new Intl.NumberFormat("en").format;
export const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.flat().filter(Boolean).map(isolated).join(" · ");
export const nameOf = (conversation) => conversation || "(no conversation)";
export const routeName = (name) => name || "(no route)";
export const armName = (name) => `arm ${isolated(name)}`;
export const modelName = (name) => name || "(model not read)";

/**
 * The log's policy is `none` with thinking off, which has no version, and also with thinking on and
 * no policy text, which has one. A `version` of null stands for all.
 */
export function policyName(name, version) {
  if (!name) return "(refused by the proxy)";
  if (name !== "none") return [name, version?.slice(0, 8)].filter(Boolean).join("@");
  if (version === null) return "No policy, thinking on or off";
  return version ? `Thinking, no policy@${version.slice(0, 8)}` : "Thinking off";
}

export function seconds(ms) {
  if (ms > 0 && ms < 0.5) return "<1 ms";
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return ms < 120_000 ? `${(ms / 1000).toFixed(1)} s` : `${number(Math.round(ms / 60_000))} min`;
}

export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  const isNearEdge = (share > 0 && share < 0.1) || (share > 0.99 && share < 1);
  return `${isNearEdge ? Number(Math.min(100 * share, 99.9).toFixed(1)) : Math.round(100 * share)}%`;
}

const toEight = (amount) => Number(amount.toFixed(8));

/** As `stats` writes it: to eight places first, and then by the float's exact value, as Python does. */
export function dollars(sum) {
  const amount = toEight(sum);
  if (amount > 0 && amount < 0.00005) return "<$0.0001";
  return (amount === 0 || amount >= 0.095 ? CENTS : SMALL_CHANGE).format(amount.toFixed(40));
}

/** `value` is the part that is known. With `unknown` turns left out of it, it gets a plus sign. */
export function atLeast(value, unknown, format) {
  if (!unknown) return format(value);
  return value && !format(value).startsWith("<") ? `${format(value)}+` : "unknown";
}

// These take figures, as proxy/viewer/overview.py gives them to the page.
export const cost = (figures) => atLeast(figures.dollars, figures.dollars_unknown, dollars);
export const thinkingCost = (figures) =>
  atLeast(figures.thinking_dollars, figures.thinking_dollars_unknown, dollars);
export const judgeCost = (figures) => atLeast(figures.judge_dollars, figures.judge_dollars_unknown, dollars);
export const failedShare = (figures) => percent(figures.failed / figures.turns);

/** An average, over the turns that a model answered. */
export const each = (figures, sum, format) => (figures.answered ? format(sum / figures.answered) : "–");
export const thoughtShare = (figures) => each(figures, figures.with_thought, percent);
export const costATurn = (figures) =>
  each(figures, toEight(figures.dollars), (amount) => atLeast(amount, figures.dollars_unknown, dollars));

/** The time in hidden rounds, shared among `turns`. Native thinking is part of a round, and has none of its own. */
export const thinkingTime = (figures, turns = 1) =>
  joined(
    figures.hidden_ms > 0 && turns > 0 && `${seconds(figures.hidden_ms / turns)} in hidden rounds`,
    figures.native_turns > 0 && "native thinking not timed",
  );

export function tokens(figures, format = number) {
  const text = atLeast(figures.tokens, figures.tokens_unknown, format);
  return text === "unknown" ? "tokens unknown" : `${text} tokens`;
}

/** The two kinds are not added up, since native thinking may be within a hidden round. */
export function thinkingTokens(figures, format = number) {
  const { hidden_tokens: hidden, native_tokens: native, native_tokens_unknown: unreported } = figures;
  const known = [hidden && `${format(hidden)} hidden`, native && `${atLeast(native, unreported, format)} native`];
  const text = known.filter(Boolean).join(", ");
  const hasOnlyStops = figures.stopped && !figures.thinking_dollars && !figures.thinking_dollars_unknown;
  if (hasOnlyStops) return "stopped rounds are not thinking";
  return joined(text && `${text} tokens`, unreported && !native && "native tokens unknown") || "no hidden rounds";
}

export const day = DAY.format;
export const clock = (date) => date.toTimeString().slice(0, 5);

export function time(ts) {
  const date = new Date(ts);
  const today = date.toDateString() === new Date().toDateString();
  const node = el("time", "", (today ? "" : `${day(date)}, `) + date.toTimeString().slice(0, 8));
  node.dateTime = node.title = ts;
  return node;
}
