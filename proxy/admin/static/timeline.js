// One conversation, turn by turn: what came in, the thoughts, the action, and the cost.

import { $, count, el, marked, nameOf, number, outcome, seconds, time } from "./dom.js";
import { Feed, showMore } from "./feed.js";

const input = (usage) =>
  usage ? usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens : 0;
const tokens = (usage) => input(usage) + (usage?.output_tokens ?? 0);

export class Timeline {
  pageSize = 100;
  turns = new Map();
  phrase = "";

  constructor(report) {
    this.report = report;
  }

  get size() {
    return this.turns.size;
  }

  /** Show the conversation `name`, or none for null, with `phrase` marked. */
  show(name, phrase) {
    const searched = phrase !== this.phrase;
    this.phrase = phrase;
    $("conversation").hidden = name === null;
    if (name !== this.name) {
      this.name = name;
      this.restart();
    } else if (searched) {
      for (const turn of this.turns.values()) this.#draw(turn);
      this.#seek();
    }
  }

  restart() {
    this.feed?.stop();
    this.turns.clear();
    this.sought = false;
    $("turns").replaceChildren();
    if (this.name === null) return;
    $("name").textContent = nameOf(this.name);
    $("name").href = `#${new URLSearchParams({ conversation: this.name })}`;
    this.feed = new Feed({ conversation: this.name }, this, this.report);
    this.add([], true);
  }

  add(records, older) {
    const pane = $("timeline");
    const fromBottom = pane.scrollHeight - pane.scrollTop;
    const touched = new Set();
    for (const record of older ? records.toReversed() : records) {
      let turn = this.turns.get(record.id);
      if (!turn) this.turns.set(record.id, (turn = { thoughts: [], node: el("li", "turn") }));
      // Turns stand in the order of their first lines.
      if (older) $("turns").prepend(turn.node);
      else if (!turn.first) $("turns").append(turn.node);
      if (older || !turn.first) turn.first = record;
      if (record.event === "turn") turn.end = record;
      else turn.thoughts[older ? "unshift" : "push"](record);
      touched.add(turn);
    }
    const following = fromBottom < pane.clientHeight + 40;
    for (const turn of touched) this.#draw(turn);
    this.#total();
    showMore($("earlier"), this.feed);
    $("absent").hidden = this.size > 0 || this.feed.more;
    if (older || following) pane.scrollTop = pane.scrollHeight - (older ? fromBottom : 0);
    if (older && !this.sought) this.#seek();
  }

  #seek() {
    const match = [...$("turns").querySelectorAll("mark")].at(-1);
    match?.scrollIntoView({ block: "center" });
    this.sought = Boolean(match);
  }

  #total() {
    const turns = [...this.turns.values()];
    const sum = (pick) => turns.reduce((total, turn) => total + (pick(turn) ?? 0), 0);
    const totals = [
      [this.feed.more ? "Latest turns" : "Turns", number(turns.length)],
      ["Thoughts", number(sum((turn) => turn.thoughts.length))],
      ["Tokens", number(sum(({ end }) => tokens(end?.usage)))],
      ["Hidden tokens", number(sum(({ end }) => tokens(end?.hidden_usage)))],
      ["Time", seconds(sum(({ end }) => end?.timings.total_ms))],
      ["Hidden time", seconds(sum(({ end }) => end?.timings.hidden_ms))],
    ];
    $("totals").replaceChildren(
      ...totals.map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value))),
    );
  }

  #draw({ node, first, thoughts, end }) {
    const mark = (text) => marked(text, this.phrase);
    const tools = (names) => names.map((name) => el("code", "", mark(name)));
    const step = (kind, label, ...body) =>
      el("div", `step ${kind}`, el("span", "label", label), el("div", "body", ...body));
    const steps = [];
    if (end?.tool_results.length) steps.push(step("", "Results of", tools(end.tool_results)));
    for (const { thought, source, round, truncated } of thoughts) {
      const absent = el("em", "", thought === null ? "Not logged" : "Empty");
      const label = source === "native" ? "Summary" : "Thought";
      steps.push(
        step(
          "thinking",
          [label, el("small", "", source === "native" ? "native thinking" : `round ${round}`)],
          el("p", "thought", thought ? mark(thought) : absent),
          truncated && el("span", "badge warn", "Cut short"),
        ),
      );
    }
    if (end) {
      const [kind, label, details] = outcome(end);
      const why = mark(details.filter(Boolean).join(": "));
      steps.push(step(kind, label, label === "Called" ? tools(details) : why));
      for (const note of end.notes) steps.push(step("warn", "Note", mark(note)));
    } else {
      steps.push(step("open", "Unfinished", el("em", "", "No action is logged yet")));
    }
    const policy = [first.policy, end?.policy_version?.slice(0, 8)].filter(Boolean).join("@");
    const about = [first.route, policy, first.model, end?.mode].filter(Boolean).join(" · ");
    node.replaceChildren(
      el("h3", "", time(first.ts), el("span", "", about), el("span", "id", mark(first.id))),
      el("div", "steps", steps),
      el("p", "cost", end && cost(end).map((text) => el("span", "", text))),
    );
  }
}

function cost({ usage, hidden_usage: hidden, timings, ...turn }) {
  const cached = usage?.cache_read_input_tokens;
  return [
    count(turn.rounds, "round"),
    tokens(usage) && `${number(input(usage))} in, ${number(usage.output_tokens)} out`,
    turn.usage_incomplete && "more may have been billed",
    cached && `${Math.round((100 * cached) / input(usage))}% cached`,
    seconds(timings.total_ms),
    turn.hidden_rounds && `hidden: ${count(tokens(hidden), "token")}, ${seconds(timings.hidden_ms)}`,
    turn.restored && `${count(turn.restored, "round")} restored`,
  ].filter(Boolean);
}
