// Puts the page together: what the address names is shown, and what is shown is in the address.

import * as address from "./address.js";
import { get, pause, sleep } from "./api.js";
import { $ } from "./dom.js";
import { showFilters, showMenus, watchFilters } from "./filters.js";
import { nameOf } from "./format.js";
import { watchFocus, watchKeys } from "./keys.js";
import { List } from "./list.js";
import { Overview } from "./overview.js";
import { Report } from "./report.js";
import { watchTheme } from "./theme.js";
import { Timeline } from "./timeline.js";

/** A proxy that takes longer than this to say that it is there is taken for frozen. */
const PATIENCE_MS = 3000;
const wide = matchMedia("(min-width: 761px)");
const list = new List(showPanes);
const timeline = new Timeline();
/** The views that cover the list. */
const VIEWS = [
  { key: "overview", title: "Overview", pane: new Overview() },
  { key: "report", title: "Report", pane: new Report() },
];
const openView = () => VIEWS.find(({ key }) => key === address.read("view"));
/** The key of the row that was open last, which gets the focus back. */
let lastRead = null;

function navigate() {
  const filters = address.pick(address.FILTERS);
  document.body.dataset.view = openView()?.key ?? "list";
  showFilters();
  for (const view of VIEWS) view.pane.show(view === openView() ? address.inForce() : null);
  if (!openView() && JSON.stringify(filters) !== JSON.stringify(list.filters)) list.show(filters);
  showPanes();
  timeline.relink();
}

function showPanes() {
  const top = wide.matches && list.isCurrent && list.first;
  if (top && !openView() && address.read("conversation") === null) {
    // The address names it too. Otherwise it would open whichever is on top another day.
    address.replace(placeOf(top));
  }
  const name = address.read("conversation");
  const isEmpty = list.isCurrent && !list.rows.size && !list.more && !list.isRough;
  const isFiltered = Object.keys(list.filters ?? {}).length > 0;

  document.body.classList.toggle("reading", name !== null);
  document.body.classList.toggle("empty", isEmpty && !isFiltered);
  const subject = openView()?.title ?? (name !== null && nameOf(name));
  document.title = subject ? `${subject} · think-proxy` : "think-proxy";
  $("by-user").hidden = !list.filters?.arm && !list.filters?.outcome;
  $("nothing").hidden = !(isEmpty && isFiltered);
  $("welcome").hidden = !(isEmpty && !isFiltered) || name !== null;
  for (const key of ["list", "overview", "report"]) $(`to-${key}`).ariaCurrent = key === document.body.dataset.view ? "page" : null;
  if (!openView()) {
    const [branch, turn] = ["branch", "turn"].map((key) => (name === null ? null : address.read(key)));
    timeline.show({ name, branch, turn, search: address.read("q") ?? "", trouble: address.read("trouble"), guard: address.read("guard") });
  }
  showRows();
  showLinks();
}

const placeOf = (row) => ({ conversation: row.name, branch: null, turn: row.turn });

function showRows() {
  for (const row of list.rows.values()) {
    const isOpen = row.name === address.read("conversation");
    row.link.href = address.changed(placeOf(row));
    row.link.ariaCurrent = isOpen ? "true" : null;
    if (isOpen) lastRead = row.key;
  }
}

function showLinks() {
  $("to-list").href = address.changed({ view: null });
  for (const { key } of VIEWS) $(`to-${key}`).href = address.changed({ view: key });
  $("back").href = address.changed(address.NO_PLACE);
  $("clear").href = address.changed(address.NO_FILTERS);
}

function go(url) {
  history.pushState(null, "", url);
  navigate();
}

const page = {
  open(link) {
    link.focus();
    if (!wide.matches) return; // It would cover the list.
    history.replaceState(null, "", link.href);
    navigate();
  },
  toList() {
    if (!wide.matches && timeline.name !== null) go($("back").href);
    (list.rows.get(lastRead) ?? list.first)?.link.focus();
  },
  toSearch() {
    page.toList();
    $("q").select();
    $("q").focus();
  },
  toTimeline() {
    const link = document.activeElement.closest("#conversations a");
    if (link && !link.ariaCurrent) go(link.href);
    $("timeline").focus();
  },
};

/** Asks whether the proxy is there, and reads everything again if what it read may be out of date. */
async function watchProxy() {
  for (let before; ; await pause(1000)) {
    const now = await get("status", {}, { patience: PATIENCE_MS });
    $("base").textContent = baseUrl(now.url);
    document.body.classList.toggle("logs-content", now.log_content);
    timeline.noteProxy(now);
    if (before && now.edition !== before.edition) {
      if (list.filters) list.refresh();
      timeline.restart();
      for (const view of VIEWS) view.pane.restart();
    }
    before = now;
  }
}

/** A proxy that listens on every address is reached by the name that this page was reached by. */
const baseUrl = (url) => url?.replace(/\/\/(0\.0\.0\.0|\[::\])/, `//${location.hostname}`) ?? "http://HOST:PORT";

/** Each answer also takes the proxy a step further through the log. */
async function watchMenus() {
  await sleep(400); // The first conversation comes first.
  for (;;) {
    const { names, progress, by_user: isByUser } = await get("menus");
    const isRead = progress === 1;
    for (const node of [$("reading"), $("indexing")]) {
      node.hidden = isRead;
      node.textContent = `${Math.floor(100 * progress)}% of the log is read. Timelines and filters wait for the rest.`;
    }
    showMenus(names);
    document.body.classList.toggle("by-user", isByUser);
    if (isRead && list.isRough && !list.busy) list.refresh();
    if (isRead) await pause(1500); // Until then it goes on in a hidden tab too.
  }
}

addEventListener("hashchange", () => {
  const wasReading = timeline.name !== null;
  navigate();
  // On a narrow page one pane replaces the other, and the focus must come along.
  if (wide.matches || openView() || wasReading === (timeline.name !== null)) return;
  (wasReading ? list.rows.get(lastRead)?.link : $("timeline"))?.focus({ preventScroll: true });
});
wide.addEventListener("change", showPanes);
// Scrolling moves the address on to another turn, and the links must lead back to that one.
for (const event of ["pointerdown", "focusin"]) addEventListener(event, showLinks);

watchFilters((changes, isNewStep) => {
  history[isNewStep ? "pushState" : "replaceState"](null, "", address.changed({ ...changes, ...address.NO_PLACE }));
  navigate();
});
watchKeys(list, timeline, page);
watchFocus();
watchTheme();
navigate();
watchProxy();
watchMenus();
