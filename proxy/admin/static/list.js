// The conversations that match the search and filters, most recently active first.

import { $, el, excerpt, marked, nameOf, outcome, time } from "./dom.js";
import { Feed, showMore } from "./feed.js";

export class List {
  pageSize = 30;
  rows = new Map();

  /** `changed(records)` is called after each update. */
  constructor(report, changed) {
    Object.assign(this, { report, changed });
  }

  get size() {
    return this.rows.size;
  }

  show(filters) {
    this.filters = filters;
    this.restart();
  }

  restart() {
    this.feed?.stop();
    this.stale = true;
    this.feed = new Feed(this.filters, this, this.report);
  }

  add(records, older) {
    const list = $("conversations");
    const focused = document.activeElement;
    if (this.stale) {
      // Cleared only now, so that the list does not blink while a search is typed.
      this.stale = false;
      this.rows.clear();
      list.replaceChildren();
    }
    const touched = new Set();
    for (const record of older ? records.toReversed() : records) {
      const name = record.conversation ?? "";
      let row = this.rows.get(name);
      if (!row) {
        row = { name, link: el("a") };
        this.rows.set(name, row);
        list.append(el("li", "", row.link));
      }
      for (const slot of ["last", record.event]) if (!older || !row[slot]) row[slot] = record;
      if (!older) list.prepend(row.link.parentNode);
      touched.add(row);
    }
    for (const row of touched) this.#draw(row);
    if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
    showMore($("older"), this.feed);
    this.changed(records);
  }

  #draw({ name, link, last, thought, turn }) {
    const phrase = this.filters.q;
    const [kind, label, details] = turn ? outcome(turn) : [];
    const text = thought?.thought || (turn ? [label, ...details].filter(Boolean).join(" · ") : "");
    link.replaceChildren(
      el("span", "line", el("strong", "", marked(nameOf(name), phrase)), time(last.ts)),
      el("span", "excerpt", marked(excerpt(text, phrase), phrase)),
      el(
        "span",
        "line",
        el("small", "", [last.route, last.policy, last.model].filter(Boolean).join(" · ")),
        kind === "bad" && el("span", "badge bad", label),
      ),
    );
  }
}
