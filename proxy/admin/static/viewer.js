// The page's state is its URL fragment: the search, the filters and the open conversation.

import { $, nameOf } from "./dom.js";
import { List } from "./list.js";
import { Timeline } from "./timeline.js";

const FACETS = ["route", "policy", "model"];
const FILTERS = ["q", ...FACETS];
const wide = matchMedia("(min-width: 761px)");
const list = new List(report, listChanged);
const timeline = new Timeline(report);
const state = () => new URLSearchParams(location.hash.slice(1));
/** The conversation that a wide page shows when its address names none. */
let fallback = null;

function link(key, value) {
  const params = state();
  if (value === null) params.delete(key);
  else params.set(key, value);
  return `#${params}`;
}

function report(problem) {
  const text = problem || "Live";
  if ($("status").textContent !== text) $("status").textContent = text;
  $("status").className = problem ? "bad" : "good";
}

function offer(facet, value) {
  const select = $(facet);
  const options = [...select.options];
  if (!value || options.some((option) => option.value === value)) return;
  select.add(new Option(value, value), options.find((option) => option.value > value));
}

function navigate() {
  const params = state();
  const filters = Object.fromEntries([...params].filter(([k, v]) => v && FILTERS.includes(k)));
  for (const facet of FACETS) offer(facet, filters[facet]);
  for (const key of FILTERS) {
    if ($(key).value.trim() !== (filters[key] ?? "")) $(key).value = filters[key] ?? "";
  }
  if (JSON.stringify(filters) !== JSON.stringify(list.filters)) {
    fallback = null;
    list.show(filters);
  }
  select();
}

function listChanged(records) {
  for (const facet of FACETS) {
    for (const value of new Set(records.map((record) => record[facet]))) offer(facet, value);
  }
  const empty = !list.size && !list.feed.more;
  const filtered = Object.keys(list.filters).length > 0;
  $("nothing").hidden = !(empty && filtered);
  document.body.classList.toggle("empty", empty && !filtered);
  const top = $("conversations").querySelector("a");
  fallback ??= [...list.rows.values()].find((row) => row.link === top)?.name ?? null;
  select();
}

function select() {
  const chosen = state().get("conversation");
  const name = chosen ?? (wide.matches ? fallback : null);
  document.body.classList.toggle("reading", chosen !== null);
  document.title = chosen === null ? "think-proxy" : `${nameOf(chosen)} · think-proxy`;
  $("welcome").hidden = name !== null || !document.body.classList.contains("empty");
  $("back").href = link("conversation", null);
  for (const row of list.rows.values()) {
    row.link.href = link("conversation", row.name);
    row.link.ariaCurrent = row.name === name ? "true" : null;
  }
  timeline.show(name, list.filters.q ?? "");
}

function move(by) {
  const links = [...$("conversations").querySelectorAll("a")];
  const next = links[links.findIndex((node) => node.ariaCurrent) + by];
  if (!next) return;
  next.focus();
  history.replaceState(null, "", next.hash);
  navigate();
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  $("theme").textContent = dark ? "Light theme" : "Dark theme";
}

for (const key of FILTERS) {
  let timer;
  $(key).addEventListener("input", () => {
    clearTimeout(timer);
    const apply = () => {
      history.replaceState(null, "", link(key, $(key).value.trim() || null));
      navigate();
    };
    if (key === "q") timer = setTimeout(apply, 150);
    else apply();
  });
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === $("q") && event.key === "Enter") $("conversations").querySelector("a")?.focus();
  else if (event.target.matches("input, select")) return;
  else if (event.key === "/") $("q").focus();
  else if (event.key === "j" || event.key === "k") move(event.key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
});
addEventListener("hashchange", () => {
  navigate();
  // On a narrow page one pane replaces the other, and the focus must come along.
  if (!wide.matches) (timeline.name === null ? $("conversations").querySelector("a") : $("timeline"))?.focus();
});
wide.addEventListener("change", select);

const system = matchMedia("(prefers-color-scheme: dark)");
let saved = null;
try {
  saved = localStorage.getItem("theme");
} catch {
  // With storage blocked, a choice lasts until the page is closed.
}
const applyTheme = () => setTheme(saved ? saved === "dark" : system.matches);
system.addEventListener("change", applyTheme);
$("theme").addEventListener("click", () => {
  saved = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  applyTheme();
  localStorage.setItem("theme", saved);
});

applyTheme();
navigate();
