// The keyboard. `j` and `k` move within the pane that has the focus.

import { $ } from "./dom.js";

/** `page` can `open(link)` a row in place, and go `toList()` and `toTimeline()`. */
export function watchKeys(list, timeline, page) {
  const move = (by, isInTimeline) => {
    if (isInTimeline) return timeline.toTurn(by);
    const { links } = list;
    const focused = links.indexOf(document.activeElement);
    const next = links[(focused < 0 ? links.findIndex((link) => link.ariaCurrent) : focused) + by];
    return next && page.open(next);
  };

  addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (document.body.dataset.view !== "list") return;
    const isInTimeline = $("conversation").contains(target);
    // Elsewhere, the side arrows scroll wide code.
    const takesArrows = target.matches("#conversations a, #timeline, .turn");

    if (target === $("q") && ["Enter", "ArrowDown"].includes(key)) page.toList();
    else if (target.matches("input, select")) return;
    else if (key === "/") page.toSearch();
    else if (key === "j" || key === "k") move(key === "j" ? 1 : -1, isInTimeline);
    else if (key === "n" || key === "N") timeline.toMatch(key === "n" ? 1 : -1);
    else if (key === "f" || key === "F") timeline.toKind("any", key === "f" ? 1 : -1);
    else if (key === "l" || (key === "ArrowRight" && takesArrows)) page.toTimeline();
    else if (key === "h" || key === "Escape" || (key === "ArrowLeft" && takesArrows)) page.toList();
    else return;
    event.preventDefault();
  });
}

/** When what has the focus is removed or hidden, the nearest part of the page that is left takes it. */
export function watchFocus() {
  let trail = [];
  addEventListener("focusin", (event) => (trail = event.composedPath().filter((node) => node === event.target || node.hasAttribute?.("tabindex"))));
  addEventListener("pointerdown", () => (trail = []));
  const isShown = (node) => node.checkVisibility({ visibilityProperty: true });
  const rescue = () => {
    if (!trail.length || isShown(trail[0])) return;
    const panes = ["overview", "report", "scroller", "timeline"].map($);
    [...trail, ...panes].find(isShown)?.focus({ preventScroll: true });
  };
  new MutationObserver(rescue).observe(document.body, { subtree: true, childList: true, attributeFilter: ["hidden", "class", "data-view"] });
}
