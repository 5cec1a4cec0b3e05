// Building the page. Text from the log only ever becomes a text node.

export const $ = (id) => document.getElementById(id);

/** Returns a function that moves the focus to what has taken its place within `node`. */
function noteFocus(node) {
  const focused = document.activeElement;
  if (focused === node || !node.contains(focused)) return null;
  const stops = () => [...node.querySelectorAll("a, button, summary, [tabindex]")];
  const place = stops().indexOf(focused);
  const isAlike = (other) => other?.tagName === focused.tagName && other.href === focused.href;
  return () => {
    const now = stops();
    const next = focused.isConnected ? focused : ([now[place], ...now].find(isAlike) ?? now[place]);
    next?.focus({ preventScroll: true });
  };
}

/** Children may be nested in arrays, and those that are falsy are left out. */
export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  return fill(node, children);
}

/** These make a browser draw all the text after them in another order, so they are spelled out. */
const OVERRIDE = /[\u202d\u202e]/g;
/** A browser gives these line breaks no width, which would join the words around them. */
const ODD_BREAK = /\r(?!\n)|[\f\v\x85\u2028\u2029]/g;
export const legible = (text) => text.replace(OVERRIDE, (found) => `\\u${found.charCodeAt(0).toString(16)}`).replace(ODD_BREAK, "\n");

export function fill(node, ...children) {
  const kept = children.flat(Infinity).filter(Boolean);
  const giveFocusBack = node.isConnected && noteFocus(node);
  node.replaceChildren(...kept.map((child) => (typeof child === "string" ? legible(child) : child)));
  if (giveFocusBack) giveFocusBack();
  return node;
}

export const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;
/** For a name among other words, which it must not pull into its own direction. */
export const isolated = (text) => (RIGHT_TO_LEFT.test(text) ? `\u2068${text}\u2069` : text);

export const link = (href, className, ...children) =>
  Object.assign(el("a", className, children), { href });

export const badge = (kind, text) => el("span", `badge ${kind}`, text);

/** One entry of a `dl`: a figure under its name, and a smaller line beneath. */
export const stat = (name, value, detail) =>
  el("div", "", el("dt", "", name), el("dd", "", value), detail && el("dd", "detail", detail));

/** Make `nodes` the children of `parent`. Those that are already in place keep their focus. */
export function arrange(parent, nodes) {
  const giveFocusBack = noteFocus(parent);
  const kept = new Set(nodes);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
  giveFocusBack?.();
}

export function isInView(node, pane) {
  const [inner, outer] = [node.getBoundingClientRect(), pane.getBoundingClientRect()];
  return inner.bottom > outer.top + 24 && inner.top < outer.bottom - 24;
}

/** Run `change`, and scroll so that the first of `nodes` that is in view and survives stays where it was. */
export function holdingStill(pane, nodes, change) {
  const anchors = [...nodes].filter((node) => isInView(node, pane));
  const tops = anchors.map((node) => node.getBoundingClientRect().top);
  change();
  const at = anchors.findIndex((node) => node.isConnected);
  if (at >= 0) pane.scrollTop += anchors[at].getBoundingClientRect().top - tops[at];
}

/** Run `redraw`, and give back the scroll positions that it took within `pane`. */
export function keepingPlace(pane, redraw) {
  const tables = () => [...pane.querySelectorAll(".table")];
  const [top, lefts] = [pane.scrollTop, tables().map((node) => node.scrollLeft)];
  redraw();
  tables().forEach((node, index) => (node.scrollLeft = lefts[index] ?? 0));
  pane.scrollTop = top;
}

/** Keep a "look further back" button in step with whatever does the looking. */
export function showMore(button, source) {
  button.dataset.label ??= button.textContent;
  button.hidden = !source.more;
  button.ariaDisabled = source.busy;
  button.textContent = source.busy ? "Reading the log…" : button.dataset.label;
  button.onclick = () => source.busy || source.older();
}
