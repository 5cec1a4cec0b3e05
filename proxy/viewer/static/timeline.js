// The open conversation: which turns are loaded, and which one the reader is at.

import * as address from "./address.js";
import { $, el, holdingStill, isInView, showMore } from "./dom.js";
import { Feed } from "./feed.js";
import { count } from "./format.js";
import { drawHeading } from "./heading.js";
import { isOfKind, kindOf } from "./kinds.js";
import { unfold, unfoldMatches } from "./text.js";
import { drawTurn, openState } from "./turn.js";
import { Words } from "./words.js";

/** A link to a turn that is gone must not load an endless conversation. */
const MAX_SOUGHT_TURNS = 10_000;
/** What a folded text is known by when its turn is drawn anew. */
const keyOf = (turn, details) => `${turn.first.id} ${details.firstChild.textContent}`;

export class Timeline {
  name = null;
  words = new Words("");
  /** By id, and in the order of their first lines. */
  #turns = new Map();
  #order = [];
  /** The turn in the address, and whether the page has yet to go there. */
  #target = null;
  #seeking = false;
  /** The branch in the address. With none, the proxy chooses. */
  #named = null;
  /** Kept over a reload: the `id` and `top` of each turn in view, and how far each unfolded text is scrolled. */
  #anchors = null;
  #unfolded = new Map();
  /** Whether new turns scroll into view. They do for a reader who went to the end, and not to a turn. */
  #follows = false;
  /** Where the page last scrolled to by itself, which tells the reader's scrolling from its own. */
  #scrolledTo = 0;
  /** The kind whose turns `toMatch` steps through. With none, it is the search's matches. */
  #kind = null;
  #trouble = null;
  #guard = null;
  /** The proxy's last word on when it started, and on the time. */
  #proxy = null;

  constructor() {
    let timer;
    $("timeline").addEventListener("scroll", () => {
      if ($("timeline").scrollTop !== this.#scrolledTo) this.#follows = this.#isAtEnd;
      this.#scrolledTo = $("timeline").scrollTop;
      if (this.#isAtEnd && !this.#seeking) $("later").hidden = true;
      clearTimeout(timer);
      timer = setTimeout(() => this.#notePlace(), 150);
    });
    $("next").onclick = () => this.toMatch(1);
    $("previous").onclick = () => this.toMatch(-1);
    $("later").onclick = () => this.#toEnd();
  }

  get size() {
    return this.#turns.size;
  }

  /** The branch on the screen, once the proxy has said which it is. */
  get branch() {
    return this.feed?.branch ?? null;
  }

  /** The oldest turn may lack its first lines, so that one does not count as found. */
  get lacksTarget() {
    const isFound = this.#turns.has(this.#target) && this.#order[0].first.id !== this.#target;
    return this.#target !== null && !isFound && this.size < MAX_SOUGHT_TURNS;
  }

  get #isAtEnd() {
    const pane = $("timeline");
    return pane.scrollHeight - pane.scrollTop < pane.clientHeight + 40;
  }

  get #inView() {
    return this.#order.filter(({ node }) => isInView(node, $("timeline")));
  }

  /** A reader who has an unfolded text in view is reading it, even at the end. */
  get #staysAtEnd() {
    const unfolded = [...$("turns").querySelectorAll("details[open]")];
    return this.#follows && !unfolded.some((node) => isInView(node, $("timeline")));
  }

  /** Show the conversation `name`, or none for null. It opens at `turn`, a match, or its end. */
  show({ name, branch, turn, search, trouble, guard }) {
    const isNewSearch = search !== this.words.search || trouble !== this.#trouble || guard !== this.#guard;
    const isOther = name !== this.name || branch !== this.#named;
    if (!isOther && turn === this.#target && !isNewSearch) return;
    if (search !== this.words.search) this.words = new Words(search);
    this.#trouble = trouble;
    this.#guard = guard;
    if (isOther || isNewSearch) this.#kind = search ? null : kindOf(trouble);
    const isElsewhere = isOther || (turn !== this.#target && !this.#turns.has(turn));
    this.#named = branch;
    this.#target = turn;
    this.#anchors = null;
    this.#unfolded.clear();
    this.#seeking = true;
    $("conversation").hidden = name === null;
    if (isElsewhere) {
      this.name = name;
      $("later").hidden = true;
      this.#reload(branch);
    } else if (name !== null) {
      if (isNewSearch) for (const each of this.#order) this.#draw(each);
      this.add({ records: [] }, true);
    }
  }

  /** Read the conversation again, and come back to the same place. */
  restart(branch = this.branch ?? this.#named) {
    if (!this.#seeking) {
      for (const turn of this.#order) {
        for (const details of turn.node.querySelectorAll("details[open]")) {
          this.#unfolded.set(keyOf(turn, details), details.lastChild.scrollTop);
        }
      }
      const inView = this.#staysAtEnd ? [] : this.#inView;
      this.#anchors = inView.map(({ first, node }) => ({ id: first.id, top: node.getBoundingClientRect().top }));
      this.#target = inView.includes(this.#turns.get(this.#target)) ? this.#target : (inView[0]?.first.id ?? null);
      address.replace({ turn: this.#target });
    }
    this.#seeking = true;
    this.#reload(branch);
  }

  /** The app has just left the branch on the screen. Follow it, unless the reader chose this one. */
  leaveFor(branch) {
    if (this.#named !== null) return false;
    $("later").hidden = this.#staysAtEnd;
    this.restart(branch);
    return true;
  }

  /** A turn with no end stops looking as if it ran, once the proxy has restarted or long been silent. */
  noteProxy(proxy) {
    this.#proxy = proxy;
    const stale = this.#order.filter((turn) => !turn.end && turn.state !== openState(turn, proxy));
    for (const turn of stale) this.#draw(turn);
    if (stale.length) this.#frame();
  }

  add({ records, figures, doubts }, older) {
    const pane = $("timeline");
    this.#follows = this.#staysAtEnd;
    // A turn's end puts the user's words above its thoughts, so a thought is the surer thing to hold.
    const inView = this.#inView.map(({ node }) => node);
    const steps = inView.flatMap((node) => [...node.querySelectorAll(".step")]);
    holdingStill(pane, [...steps, ...inView], () => {
      const touched = new Set((older ? records.toReversed() : records).map((each) => this.#take(each, older)));
      for (const turn of touched) {
        const { id } = turn.first;
        if (figures && Object.hasOwn(figures, id)) turn.figures = figures[id];
        if (doubts && Object.hasOwn(doubts, id)) turn.doubt = doubts[id];
        this.#draw(turn);
      }
      this.#frame();
    });
    if (this.#seeking || (this.#follows && !older)) pane.scrollTop = pane.scrollHeight;
    else if (!older && records.length && !this.#isAtEnd) $("later").hidden = false;
    this.#scrolledTo = pane.scrollTop;
    if (this.#seeking) this.#seek();
  }

  /** Go `by` turns up or down. */
  toTurn(by) {
    const turn = this.#order[this.#order.indexOf(this.#turns.get(this.#target)) + by];
    if (turn) this.#choose(turn).focus({ preventScroll: true });
  }

  /** Go to the next turn of the kind `key`, or the one before. Each step after it does the same. */
  toKind(key, by = 1) {
    const isFirst = this.#kind !== kindOf(key) && !$("turns").querySelector(".chosen");
    this.#kind = kindOf(key);
    if (isFirst && by > 0 && this.#matches.length) this.#choose(this.#matches[0]);
    else this.toMatch(by);
  }

  /** Go to the next turn with a match, or the one before, and round at the end. */
  toMatch(by) {
    const here = this.#order.indexOf(this.#turns.get(this.#target));
    const ahead = [...this.#order.slice(here + 1), ...this.#order.slice(0, here + 1)].filter((turn) => this.#isMatch(turn));
    const turn = ahead.filter((each) => each.first.id !== this.#target).at(by > 0 ? 0 : -1) ?? ahead[0];
    if (turn) this.#choose(turn);
    else this.#countMatches();
  }

  /** Point each turn's link at the present address. */
  relink() {
    for (const turn of this.#order) turn.link.href = this.#href(turn);
  }

  #isMatch(turn) {
    return this.#kind ? isOfKind(turn, this.#kind, this.#guard) : turn.score > 0;
  }

  get #matches() {
    return this.#order.filter((turn) => this.#isMatch(turn));
  }

  /** Branches share their first turns, and a turn alone leads to the one that the chat went on in. */
  #placeOf(turn) {
    return { conversation: this.name, branch: this.feed.isLeft ? this.branch : this.#named, turn: turn.first.id };
  }

  #href(turn) {
    return address.changed(this.#placeOf(turn));
  }

  /** Every node goes at once, since its text may have been purged. */
  #reload(branch) {
    this.feed?.stop();
    this.feed = null;
    this.#turns.clear();
    this.#order = [];
    $("turns").replaceChildren();
    $("lost").hidden = true;
    if (this.name === null) return;
    this.feed = new Feed({ conversation: this.name, branch, turn: this.#target }, this);
    this.#frame();
  }

  #take(record, older) {
    let turn = this.#turns.get(record.id);
    if (!turn) {
      turn = { first: record, thoughts: [], node: Object.assign(el("li", "turn"), { tabIndex: -1 }) };
      this.#turns.set(record.id, turn);
      this.#order[older ? "unshift" : "push"](turn);
      $("turns")[older ? "prepend" : "append"](turn.node);
    }
    if (older) turn.first = record;
    if (record.event === "turn") turn.end = record;
    else turn.thoughts[older ? "unshift" : "push"](record);
    return turn;
  }

  #draw(turn) {
    turn.state = turn.end ? null : openState(turn, this.#proxy);
    drawTurn(turn, this.words, this.#href(turn));
    turn.score = this.words.countIn(turn.node);
    for (const details of turn.node.querySelectorAll("details")) {
      const key = keyOf(turn, details);
      if (!this.#unfolded.has(key)) continue;
      unfold(details);
      details.lastChild.scrollTop = this.#unfolded.get(key);
      this.#unfolded.delete(key);
    }
  }

  /** Everything around the turns. */
  #frame() {
    // The route, policy and model are named where they change.
    this.#order.forEach((turn, index) => {
      const before = this.#order[index - 1];
      turn.aboutNode.hidden = Boolean(before) && (before.about === turn.about || !turn.end);
    });
    drawHeading(this.name, this.#order, this.feed, this.words, (key) => this.toKind(key));
    showMore($("earlier"), this.feed);
    $("absent").hidden = this.size > 0 || this.feed.more;
    this.#countMatches();
  }

  #countMatches() {
    const matches = this.#matches;
    const at = matches.indexOf(this.#turns.get(this.#target)) + 1;
    const noun = this.#kind?.noun ?? "match";
    const all = this.#kind ? count(matches.length, noun) : `${matches.length} matching`;
    $("matches").hidden = !matches.length;
    $("match").textContent = at ? `${noun[0].toUpperCase()}${noun.slice(1)} ${at} of ${matches.length}` : all;
  }

  #seek() {
    const target = this.#turns.get(this.#target);
    if ((!target || this.#anchors) && this.feed.busy) return;
    this.#seeking = false;
    if (this.#anchors) return this.#comeBack();
    $("lost").hidden = Boolean(target) || this.#target === null || !this.size;
    const best = this.#order.reduce((a, b) => (b.score > (a?.score ?? 0) ? b : a), null);
    const turn = target ?? (this.#target === null ? best : null);
    if (turn) this.#choose(turn);
    else if (this.#target === null) this.#toEnd();
  }

  /** To where the reader was before a reload, or to the end if none of those turns is left. */
  #comeBack() {
    const anchor = this.#anchors.find(({ id }) => this.#turns.has(id));
    this.#anchors = null;
    if (!anchor) return this.#toEnd();
    $("timeline").scrollTop += this.#turns.get(anchor.id).node.getBoundingClientRect().top - anchor.top;
    this.#scrolledTo = $("timeline").scrollTop;
    this.#follows = false;
    if (this.#isAtEnd) $("later").hidden = true;
    this.#notePlace();
  }

  #toEnd() {
    $("timeline").scrollTop = $("timeline").scrollHeight;
    this.#scrolledTo = $("timeline").scrollTop;
    this.#follows = true;
    $("later").hidden = true;
    this.#notePlace();
  }

  #choose(turn) {
    $("turns").querySelector(".chosen")?.classList.remove("chosen");
    turn.node.classList.add("chosen");
    unfoldMatches(turn.node);
    turn.node.scrollIntoView({ block: "start" });
    const match = [...turn.node.querySelectorAll("mark")].find((mark) => mark.checkVisibility());
    if (match && !isInView(match, $("timeline"))) match.scrollIntoView({ block: "center" });
    this.#scrolledTo = $("timeline").scrollTop;
    this.#follows = false;
    this.#setTarget(turn);
    return turn.node;
  }

  /** Keep the address on a turn that is on the screen. */
  #notePlace() {
    if (this.#seeking || address.read("view") !== null || address.read("conversation") !== this.name) return;
    const visible = this.#inView;
    if (visible.length && !visible.includes(this.#turns.get(this.#target))) this.#setTarget(visible[0]);
  }

  #setTarget(turn) {
    this.#target = turn.first.id;
    const place = this.#placeOf(turn);
    this.#named = place.branch;
    address.replace(place);
    this.#countMatches();
  }
}
