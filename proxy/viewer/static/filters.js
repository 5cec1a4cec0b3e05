// The search box and the menus, kept in step with the address.

import * as address from "./address.js";
import { $, legible } from "./dom.js";
import { armName, modelName, policyName, routeName } from "./format.js";
import { KINDS } from "./kinds.js";

const TYPING_MS = 200;
const CUSTOM = "custom";
/** Menus that appear once the log has a name for them. */
const OPTIONAL = ["guard", "arm"];
const ENDS = ["since", "until"];
/** The log's names for each menu, and its policies' `versions`. */
let names = {};
/** The field that made the last step in the browser's history, while it keeps the focus. */
let typedIn = null;

/** `apply(changes, isNewStep)` is called with what the reader has chosen. */
export function watchFilters(apply) {
  // Back undoes all that was typed into a field, and not one key.
  const typed = (field, changes, hasFocus) => {
    const isNewStep = typedIn !== field;
    typedIn = hasFocus ? field : null;
    apply(changes, isNewStep);
  };
  for (const event of ["focusout", "popstate"]) addEventListener(event, () => (typedIn = null));

  let timer;
  const search = () => {
    clearTimeout(timer);
    const q = $("q").value.trim() || null;
    if (q !== address.read("q")) typed($("q"), { q }, $("q") === document.activeElement);
  };
  $("q").addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(search, TYPING_MS);
  });
  $("q").addEventListener("change", search);

  $("trouble").append(...KINDS.map(({ key, choice }) => new Option(choice, key)));
  for (const key of ["trouble", "outcome", ...OPTIONAL]) {
    $(key).addEventListener("input", () => apply({ [key]: $(key).value || null }, true));
  }
  for (const key of address.MENUS) {
    $(key).addEventListener("input", () => apply($(key).selectedOptions[0].filters ?? anyOf(key), true));
  }
  $("period").addEventListener("input", () => {
    const { value } = $("period");
    const today = new Date(new Date().setHours(0, 0, 0, 0)).toISOString();
    apply({ since: value === CUSTOM ? today : value || null, until: null }, true);
  });
  for (const end of ENDS) {
    for (const field of fieldsOf(end)) {
      field.addEventListener("change", () => {
        // The browser reports each keystroke, as in a month of 0 or a year of 0002.
        // Between the month and the day it says that nothing has the focus.
        if (fieldsOf(end).every((each) => each.validity.valid)) typed(field, { [end]: momentOf(end) }, true);
      });
    }
  }
}

export function showFilters() {
  const value = (key) => address.read(key) ?? "";
  if ($("q").value.trim() !== value("q")) $("q").value = value("q");
  for (const key of ["trouble", "outcome"]) $(key).value = value(key);
  const isPreset = !value("until") && [...$("period").options].some((each) => each.value === value("since"));
  if (!typedIn || !$("range").contains(typedIn)) showRange(isPreset);
  $("clear").hidden = !Object.keys(address.inForce()).length;
  showMenus(names);
}

function showRange(isPreset) {
  $("period").value = isPreset ? (address.read("since") ?? "") : CUSTOM;
  $("range").hidden = isPreset;
  for (const end of ENDS) {
    const [date, time] = fieldsOf(end);
    [date.value, time.value] = dateAndTime(end);
  }
}

const fieldsOf = (end) => [$(end), $(`${end}-time`)];

/** A date with no time takes in that whole day. */
function momentOf(end) {
  const [date, time] = fieldsOf(end).map((field) => field.value);
  if (!date) return null;
  const moment = new Date(`${date}T${time || "00:00"}`);
  if (end === "until" && !time) moment.setDate(moment.getDate() + 1);
  return moment.toISOString();
}

/** The reverse of `momentOf`, from the address. An age such as `2h` gives nothing. */
function dateAndTime(end) {
  const text = address.read(end) ?? "";
  // As on the server, a bare date is local midnight.
  const moment = new Date(/^\d{4}-/.test(text) ? text.padEnd(16, "T00:00") : NaN);
  if (Number.isNaN(moment.getTime())) return ["", ""];
  const isMidnight = moment.getHours() === 0 && moment.getMinutes() === 0;
  if (end === "until" && isMidnight) moment.setDate(moment.getDate() - 1);
  const local = new Date(moment - 60_000 * moment.getTimezoneOffset()).toISOString();
  return [local.slice(0, 10), isMidnight ? "" : local.slice(11, 16)];
}

const anyOf = (key) => (key === "policy" ? { policy: null, version: null } : { [key]: null });

/** A menu's option for these `filters`. */
function option(key, name, version = null) {
  const label = { route: routeName, policy: policyName, model: modelName, arm: armName }[key]?.(name, version) ?? name;
  const value = version === null && name ? name : `${name}@${version ?? ""}`;
  const filters = key === "policy" ? { policy: name, version } : { [key]: name };
  return Object.assign(new Option(legible(label), value), { filters });
}

/** A policy's versions are offered where they differ. Those of `none` mean different things. */
function policyOptions(name) {
  const versions = (names.versions ?? []).filter(([policy]) => policy === name);
  const each = versions.map(([, version]) => option("policy", name, version));
  return name === "none" && each.length ? each : [option("policy", name), ...(each.length > 1 ? each : [])];
}

export function showMenus(latest) {
  names = latest;
  for (const key of [...address.MENUS, ...OPTIONAL]) {
    const wanted = (names[key] ?? []).flatMap((name) => (key === "policy" ? policyOptions(name) : option(key, name)));
    const name = address.read(key);
    const chosen = name === null ? null : option(key, name, key === "policy" ? address.read("version") : null);
    if (chosen && !wanted.some(({ value }) => value === chosen.value)) wanted.push(chosen);
    $(key).hidden = OPTIONAL.includes(key) && !wanted.length;
    const [any, ...present] = $(key).options;
    // An open menu closes if its options are replaced, so that is done only for a change.
    const values = (options) => JSON.stringify(options.map(({ value }) => value));
    if (values(wanted) !== values(present)) $(key).replaceChildren(any, ...wanted);
    if ($(key).value !== (chosen?.value ?? "")) $(key).value = chosen?.value ?? "";
  }
}
