// What `think-proxy report` prints. The proxy words it, and the page adds the links.

import * as address from "./address.js";
import { get, pause, restAfter, until } from "./api.js";
import { $, el, fill, keepingPlace, link } from "./dom.js";
import { percent } from "./format.js";

/** By a row's heading: the count behind it, and the filters that pick those out of an arm. */
const BEHIND = new Map([
  ["with an outcome", ["labelled", { outcome: "given" }]],
  ["success rate", ["successes", { outcome: "good" }]],
  ["broke a guard's rule", ["stopped", { trouble: "broke_rule" }]],
  ["had an error or refusal", ["failed", { trouble: "error_or_refusal" }]],
]);

export class Report {
  #stopped = new AbortController();
  #scope = null;

  /** Follow the log within `scope`, or stop for null. */
  show(scope) {
    if (JSON.stringify(scope) === JSON.stringify(this.#scope)) return;
    this.#scope = scope;
    this.restart();
  }

  restart() {
    this.#stopped.abort();
    if (!this.#scope) return;
    $("report").ariaBusy = true;
    const { signal } = (this.#stopped = new AbortController());
    until(signal, async () => {
      for (let drawn; ; ) {
        const asked = performance.now();
        const found = await get("report", this.#scope, { signal });
        $("report").ariaBusy = false;
        if (drawn !== JSON.stringify(found)) keepingPlace($("report"), () => fill($("report"), page(found)));
        drawn = JSON.stringify(found);
        await pause(found.progress < 1 ? 0 : restAfter(asked), signal);
      }
    });
  }
}

function page(found) {
  const heading = (text) => el("div", "heading", el("h2", "", "Report"), el("span", "aside", text));
  if (found.progress < 1) {
    return [heading(), el("p", "notice", `The report needs the whole log: ${Math.floor(100 * found.progress)}% is read.`)];
  }
  const { route, routes, shares, arms, warnings, differences } = found;
  const hasNoSplit = routes.length > 0 && !routes.includes(route);
  const split = Object.entries(shares).map(([arm, share]) => `${arm} ${percent(share)}`).join(", ");
  const others = routes.filter((each) => each !== route).map((each) => [" ", link(address.changed({ route: each }), "", each)]);
  return [
    heading(arms.length > 0 && `Route ${route}, last split as ${split}`),
    Object.assign(el("p", found.winner && "won", hasNoSplit ? `The log has no split on the route ${route}.` : found.verdict), { id: "verdict" }),
    warnings.map((warning) => el("p", "notice warn", `Warning: ${warning}`)),
    others.length > 0 && el("p", "aside", "Routes with a split:", others),
    arms.length > 0 && table(found),
    arms.length > 0 && el("p", "aside if-by-user", "Where the split goes by user, all of one user's unnamed chats count as one conversation here. The list and the overview count each chat."),
    differences.length > 0 && el("ul", "", differences.map((line) => el("li", "", line))),
    routes.length > 0
      ? el("p", "aside", "The menus above stand for --route, --since and --until. Times go by when a conversation began. This is one replica's log: for several, run ", el("code", "", "think-proxy report"), ".")
      : el("p", "aside", "To try thinking on a tenth of your conversations, put ", el("code", "", "split = { tool = 10, off = 90 }"), " in the config."),
  ];
}

/** On a narrow page, a cell is labelled with its arm. */
function cell(arm, content) {
  const node = el("td", "", content);
  node.dataset.title = arm.name;
  return node;
}

function table({ route, arms, columns }) {
  const to = (arm, filters, text) => link(address.listOf({ route, arm: arm.name, ...filters }), "", text);
  const row = (title, cells, className) => el("tr", className, Object.assign(el("th", "", title), { scope: "row" }), cells);
  const body = Object.keys(columns[0]).filter(Boolean).map((title) => {
    const [count, filters] = BEHIND.get(title) ?? ["conversations"];
    const cells = arms.map((arm, index) => {
      const text = columns[index][title];
      return cell(arm, arm[count] ? to(arm, filters, text) : text);
    });
    const line = row(title.trim(), cells, title.startsWith(" ") && "under");
    if (count !== "successes") return line;
    const bad = arms.map((arm) => {
      const number = arm.labelled - arm.successes;
      return cell(arm, number ? to(arm, { outcome: "bad" }, number.toLocaleString("en")) : arm.labelled ? "0" : "-");
    });
    return [line, row("went badly", bad, "under")];
  });
  const head = el("tr", "", el("th", "", "arm"), arms.map((arm) => el("th", "", to(arm, {}, arm.name))));
  const node = el("div", "table", el("table", "", el("thead", "", head), el("tbody", "", body)));
  return Object.assign(node, { tabIndex: 0, role: "region", ariaLabel: "By arm" });
}
