// The overview's tables: each route, policy version or model beside the others.

import * as address from "./address.js";
import { el, link } from "./dom.js";
import * as format from "./format.js";
import { behind } from "./kinds.js";

const { number, seconds, short } = format;

/** `filtersOf` gives what picks out a row's turns. */
export const SIDES = {
  route: { title: "Route", nameOf: format.routeName, filtersOf: (route) => ({ route }) },
  policy: {
    title: "Policy version",
    nameOf: format.policyName,
    filtersOf: (policy, version) => ({ policy, version: policy ? version : null }),
  },
  model: { title: "Model", nameOf: format.modelName, filtersOf: (model) => ({ model }) },
};

export const labelOf = (side, { name, version, is_rest: isRest }) => (isRest ? name : SIDES[side].nameOf(name, version));
/** Null for the row that gathers the rest, which no filter describes. */
export const filtersOf = (side, { name, version, is_rest: isRest }) => (isRest ? null : SIDES[side].filtersOf(name, version));

/**
 * `size` sets the length of a cell's bar. A cell leads to the conversations that have the kind
 * of turn `trouble`, or else to all of its row's. A column with `needs` is left out while that figure is zero.
 */
const COLUMNS = [
  { title: "Turns", text: (f) => number(f.turns), size: (f) => f.turns },
  { title: "Rejected", text: (f) => number(f.rejected), trouble: "rejected", needs: "rejected" },
  { title: "Failed turns", text: format.failedShare, size: (f) => f.failed / f.turns, trouble: "any" },
  { title: "With a thought", text: format.thoughtShare, size: (f) => f.with_thought / f.answered, trouble: "with_thought" },
  { title: "Tokens", text: (f) => format.atLeast(f.tokens, f.tokens_unknown, short) },
  { title: "Cost", text: format.cost },
  { title: "For thinking", text: format.thinkingCost },
  { title: "Cost a turn", text: format.costATurn, size: (f) => f.dollars / f.answered },
  { title: "Time a turn", text: (f) => format.each(f, f.answered_ms, seconds), size: (f) => f.answered_ms / f.answered },
];

export function table(side, rows, total) {
  const { title } = SIDES[side];
  const columns = COLUMNS.filter(({ needs }) => !needs || total[needs] > 0);
  const most = columns.map(({ size }) => size && Math.max(...rows.map((row) => size(row.figures) || 0)));
  const hasOutcomes = rows.some(({ outcomes }) => outcomes.good + outcomes.bad > 0);
  const body = rows.map((row) => {
    const filters = filtersOf(side, row);
    const cells = columns.map((column, index) => cell(column, row.figures, filters, rows.length > 1 && most[index]));
    const label = labelOf(side, row);
    if (hasOutcomes) cells.push(outcomeCell(row.outcomes, filters));
    const name = el("th", "", filters ? link(address.listOf(filters), "", label) : label);
    return el("tr", "", Object.assign(name, { scope: "row" }), cells);
  });
  return frame(title, hasOutcomes ? [...columns, WENT_BADLY] : columns, body, `By ${title.toLowerCase()}`);
}

const WENT_BADLY = { title: "Went badly" };

/** Of the row's conversations that have an outcome. */
function outcomeCell({ good, bad }, filters) {
  const given = good + bad;
  const text = given ? [format.percent(bad / given), " ", el("small", "of", `${number(bad)} of ${number(given)}`)] : "–";
  const node = el("td", "", filters && bad ? link(address.listOf({ ...filters, outcome: "bad" }), "", text) : text);
  node.dataset.title = WENT_BADLY.title;
  return node;
}

/** `figure` is one of `GUARD_NAMES`, in proxy/log/figures.py. They count calls and replies. */
const GUARD_COLUMNS = [
  { title: "Passed", figure: "passed" },
  { title: "Stopped", figure: "stopped", trouble: "stopped" },
  { title: "Would stop", figure: "would_stop", trouble: "would_stop" },
  { title: "Held", figure: "held", trouble: "held" },
  { title: "Undecided", figure: "undecided" },
  { title: "Then repeated", figure: "repeated" },
  { title: "Then changed", figure: "changed" },
  { title: "Then dropped", figure: "dropped" },
  { title: "Gave up", figure: "gave_up", trouble: "gave_up" },
];

export function guardTable(guards) {
  const body = guards.map(({ route, name, figures }) => {
    const to = (trouble, text) => link(address.listOf({ route, guard: name, trouble }), "", text);
    const cells = GUARD_COLUMNS.map(({ title, figure, trouble = `guard_${figure}` }) => {
      const node = el("td", "", figures[figure] ? to(trouble, number(figures[figure])) : "0");
      node.dataset.title = title;
      return node;
    });
    const label = el("th", "", to(null, name), " ", el("small", "", format.routeName(route)));
    return el("tr", "", Object.assign(label, { scope: "row" }), cells);
  });
  return frame("Guard and route", GUARD_COLUMNS, body, "By guard");
}

function frame(title, columns, body, ariaLabel) {
  const head = el("tr", "", [title, ...columns.map((column) => column.title)].map((each) => el("th", "", each)));
  const node = el("div", "table", el("table", "", el("thead", "", head), el("tbody", "", body)));
  node.style.setProperty("--columns", columns.length);
  return Object.assign(node, { tabIndex: 0, role: "region", ariaLabel });
}

function cell({ title, text, size, trouble }, figures, filters, most) {
  const bar = most > 0 && el("i", "meter");
  if (bar) bar.style.width = `${(100 * (size(figures) || 0)) / most}%`;
  const href = filters && behind(figures, trouble, filters);
  // The row's name is the keyboard's way to the same list.
  const value = href ? Object.assign(link(href, "", text(figures)), { tabIndex: trouble ? 0 : -1 }) : text(figures);
  const node = el("td", "", value, bar);
  node.dataset.title = title;
  return node;
}
