// The overview of the whole log: its totals, charts over time, and tables side by side.

import * as address from "./address.js";
import { get, pause, restAfter, until } from "./api.js";
import { Chart, swatch } from "./charts.js";
import { $, el, fill, keepingPlace, link, stat } from "./dom.js";
import * as format from "./format.js";
import { badgesIn, behind } from "./kinds.js";
import { SIDES, filtersOf, guardTable, labelOf, table } from "./tables.js";

const { count, dollars, number, percent, seconds, short } = format;
const DAY = 86400;
/** The last colour is grey, for the series that gathers the rest. */
const COLOURS = [0, 1, 2, 3, 4];
const GREY = 5;
const NO_PRICE = "Unknown. The log lacks the usage, or the model has no price. The config can set one.";

/** As `Chart` takes them. `unknown` is the figure that counts the turns which a value leaves out. */
const MEASURES = [
  { title: "Turns", value: (f) => f.turns, format: number, isCount: true },
  {
    title: "Share with a thought",
    value: (f) => f.with_thought / f.answered,
    format: percent,
    isRatio: true,
    trouble: "with_thought",
  },
  { title: "Failed turns", value: (f) => f.failed, format: number, isCount: true, trouble: "any" },
  { title: "Cost", value: (f) => f.dollars, format: dollars, text: format.cost, unknown: "dollars_unknown", whyUnknown: NO_PRICE },
  {
    title: "Cost of thinking",
    value: (f) => f.thinking_dollars,
    format: dollars,
    text: format.thinkingCost,
    unknown: "thinking_dollars_unknown",
    whyUnknown: NO_PRICE,
  },
  { title: "Time a turn", value: (f) => f.answered_ms / f.answered, format: seconds, isRatio: true },
];

export class Overview {
  #stopped = new AbortController();
  #scope = null;
  #answer = null;
  #drawn = "";
  #charts = MEASURES.map((measure) => new Chart(measure));
  /** For each side, the colour of each series that is on the screen, by its label. */
  #colours = {};

  /** Follow the log within `scope`, or stop for null. */
  show(scope) {
    if (JSON.stringify(scope) !== JSON.stringify(this.#scope)) {
      this.#scope = scope;
      this.restart();
    } else if (this.#answer) this.#draw();
  }

  restart() {
    this.#stopped.abort();
    this.#answer = null;
    if (!this.#scope) return;
    $("figures").ariaBusy = true;
    const { signal } = (this.#stopped = new AbortController());
    const params = { ...this.#scope, zone: -60 * new Date().getTimezoneOffset() };
    until(signal, async () => {
      for (let nextDraw = 0; ; ) {
        const asked = performance.now();
        this.#answer = await get("overview", params, { signal });
        $("figures").ariaBusy = false;
        const isReading = this.#answer.progress < 1;
        // Each answer takes the proxy further through the log, and not each is worth drawing.
        if (!isReading || performance.now() > nextDraw) {
          this.#draw();
          nextDraw = performance.now() + 500;
        }
        await pause(isReading ? 0 : restAfter(asked), signal);
      }
    });
  }

  #draw() {
    const { total, sides, guards, outcomes, progress, overflow, start, end } = this.#answer;
    const state = JSON.stringify([this.#answer, location.hash]);
    if (state === this.#drawn) return;
    this.#drawn = state;

    const moment = (at) => `${format.day(at * 1000)}, ${format.clock(new Date(at * 1000))}`;
    $("span").textContent = total.turns ? `${moment(start)} to ${moment(end)}` : "";
    $("caveat").hidden = progress === 1 && !overflow;
    $("caveat").textContent =
      progress < 1
        ? `These figures are partial: ${Math.floor(100 * progress)}% of the log has been read so far.`
        : "The log has too many names to keep apart. Some turns count only under “(other)”. A filter finds them.";
    $("quiet").hidden = total.turns > 0 || progress < 1;
    $("figures").hidden = !total.turns;
    if (!total.turns) return;

    const side = Object.hasOwn(SIDES, address.read("by")) ? address.read("by") : "route";
    const series = this.#seriesOf(side, sides[side].series);
    const times = timesOf(this.#answer);
    keepingPlace($("overview"), () => {
      fill($("cards"), cards(total, outcomes));
      $("guards").hidden = !guards.length;
      fill($("guard-table"), guardTable(guards));
      $("stopped-rounds").hidden = !total.stopped;
      $("rejected").hidden = !total.rejected;
      fill($("by"), Object.entries(SIDES).map(([key, { title }]) => choice(key, title, key === side)));
      fill($("legend"), series.map(legend));
      for (const chart of this.#charts) chart.draw(series, times, total);
      if (!$("charts").firstChild) fill($("charts"), this.#charts.map((chart) => chart.node));
      fill($("tables"), Object.keys(SIDES).map((key) => table(key, sides[key].rows, total)));
    });
  }

  /** A series keeps its colour, and its place in a bar, when another overtakes it. */
  #seriesOf(side, found) {
    const before = this.#colours[side] ?? new Map();
    const series = found.map((each) => {
      const label = labelOf(side, each);
      return { label, bars: each.bars, filters: filtersOf(side, each), colour: each.is_rest ? GREY : before.get(label) };
    });
    const free = COLOURS.filter((colour) => !series.some((each) => each.colour === colour));
    for (const each of series) each.colour ??= free.shift();
    this.#colours[side] = new Map(series.map(({ label, colour }) => [label, colour]));
    return series.sort((a, b) => a.colour - b.colour);
  }
}

const choice = (key, name, isChosen) =>
  Object.assign(link(address.changed({ by: key }), "", name), { ariaCurrent: isChosen ? "true" : null });

const legend = ({ label, colour, filters }) =>
  el("li", "", swatch(colour), filters ? link(address.listOf(filters), "", label) : label);

function cards(total, { good, bad }) {
  const leading = (key, text) => (behind(total, key) ? link(behind(total, key), "", text) : text);
  const listed = (items) => items.length > 0 && items.map((item, index) => [index > 0 && ", ", el("span", "item", item)]);
  const failures = badgesIn(total).filter(({ fails }) => fails).map(({ key, text }) => leading(key, text));
  const thinking = total.answered > 0 && leading("with_thought", `${format.thoughtShare(total)} with a thought`);
  const time = format.each(total, total.answered_ms, seconds);
  const went = (outcome, text) => link(address.listOf({ outcome }), "", text);
  const stops = [
    total.would_stop > 0 && leading("would_stop", `${number(total.would_stop)} would stop`),
    total.held > 0 && leading("held", `${number(total.held)} held`),
    total.gave_up > 0 && leading("gave_up", `${number(total.gave_up)} gave up`),
    total.handed_over > 0 && leading("handed_over", `${number(total.handed_over)} handed over`),
    total.judge_calls > 0 && `judges cost ${format.judgeCost(total)}`,
  ].filter(Boolean);
  return [
    stat("Turns", leading(null, number(total.turns)), thinking),
    stat("Cost", leading(null, format.cost(total)), format.tokens(total, short)),
    stat("For thinking", leading("with_thought", format.thinkingCost(total)), format.thinkingTokens(total, short)),
    stat("Time a turn", leading(null, time), format.thinkingTime(total, total.answered)),
    stat("Failed turns", leading("any", number(total.failed)), listed(failures)),
    good + bad > 0
      ? stat("Went badly", went("bad", percent(bad / (good + bad))), went("given", `${number(bad)} of ${count(good + bad, "conversation")} with an outcome`))
      : stat("Went badly", "unknown", "no conversation has an outcome"),
    total.stopped + stops.length > 0 && stat("Turns with a stop", leading("stopped", number(total.stopped)), listed(stops)),
  ];
}

/** For each bar: when it starts, its two labels, and the `filters` that pick out its time. */
function timesOf({ bars, bar_seconds: width, since, until: end }) {
  const spansDays = format.day(bars[0] * 1000) !== format.day(bars.at(-1) * 1000);
  const iso = (at) => new Date(at * 1000).toISOString();
  return bars.map((start) => {
    // The first and the last bar may reach beyond the period that was asked for.
    const filters = { since: iso(Math.max(start, since ?? 0)), until: iso(Math.min(start + width, end ?? Infinity)) };
    if (width >= DAY) {
      // Named from noon, since summer time shifts a day's start by an hour.
      const [first, last] = [start + DAY / 2, start + width - DAY / 2].map((at) => format.day(at * 1000));
      return { start, filters, brief: first, long: first === last ? first : `${first} to ${last}` };
    }
    const [from, to] = [new Date(start * 1000), new Date((start + width) * 1000)];
    const whole = `${format.day(from)}, ${format.clock(from)}`;
    return { start, filters, brief: spansDays ? whole : format.clock(from), long: `${whole} to ${format.clock(to)}` };
  });
}
