// The token that opens the log. It comes in the printed address, or the reader types it.
// A cookie would go to every other port of this host too, so it is kept in the origin's storage.

import { $ } from "./dom.js";

const KEY = "token";
const given = new URLSearchParams(location.search).get(KEY);
/** For a browser that allows no storage. */
let inMemory = "";

function keep(token) {
  inMemory = token;
  try {
    localStorage.setItem(KEY, token);
  } catch {
    // It lasts as long as this page.
  }
}

function kept() {
  try {
    return localStorage.getItem(KEY) ?? inMemory;
  } catch {
    return inMemory;
  }
}

export const tokenHeader = () => ({ "X-Think-Viewer": encodeURIComponent(kept()) });

/** Put the form in the page's place, or take it away. */
export const showLock = (isLocked) => document.body.classList.toggle("locked", isLocked);

if (given) {
  keep(given);
  // So that a link which is copied from here does not give the token away.
  history.replaceState(null, "", location.pathname + location.hash);
}

$("lock").onsubmit = (event) => {
  event.preventDefault();
  keep($("token").value.trim().replace(/^http.*\?token=/, ""));
  $("token").value = "";
};
