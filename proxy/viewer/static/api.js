// Asking the proxy, again and again if need be, and saying in the header how that goes.

import { $ } from "./dom.js";
import { showLock, tokenHeader } from "./token.js";

export const POLL_MS = 700;
/** What is wrong, by the path that was asked for. */
const problems = new Map();

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Wait `ms`, and then for as long as the tab is hidden. */
export async function pause(ms, signal) {
  await sleep(ms);
  while (document.hidden && !signal?.aborted) await sleep(POLL_MS);
}

/** How long to wait before asking again. While the proxy works on a slow answer, it gives no other. */
export const restAfter = (asked) => Math.max(3000, 5 * (performance.now() - asked));

/** Run `work`, which ends quietly when `signal` stops it. */
export async function until(signal, work) {
  try {
    await work();
  } catch (error) {
    if (!signal.aborted) throw error;
  }
}

/** `fetch` refuses a URL with a password in it, and a relative one would inherit the page's. */
const urlOf = (path) => new URL(`api/${path}`, location.origin + location.pathname);

/** Tries once. Returns what went wrong, or an empty text. The header shows that this page sent it. */
export async function post(path, body) {
  const headers = { "Content-Type": "application/json", ...tokenHeader() };
  try {
    const reply = await fetch(urlOf(path), { method: "POST", headers, body: JSON.stringify(body), signal: AbortSignal.timeout(15_000) });
    return reply.ok ? "" : `Not saved. ${(await reply.text()).slice(0, 300)}`;
  } catch {
    return "The proxy did not answer, so this may not be saved.";
  }
}

/** Tries once to save the answer as a file. Returns what went wrong, or an empty text. */
export async function download(path, params, name) {
  const url = urlOf(path);
  url.search = new URLSearchParams(params);
  try {
    const reply = await fetch(url, { headers: tokenHeader() });
    if (!reply.ok) return (await reply.text()).slice(0, 300);
    const href = URL.createObjectURL(await reply.blob());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    return "";
  } catch {
    return "The proxy did not answer.";
  }
}

/** Keeps trying until it has the answer or `signal` stops it. One try may take `patience` ms. */
export async function get(path, params = {}, { signal, patience = 120_000 } = {}) {
  const url = urlOf(path);
  url.search = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null));
  const forget = () => report(path, "");
  signal?.addEventListener("abort", forget);
  try {
    for (;;) {
      const limit = AbortSignal.timeout(patience);
      try {
        const reply = await fetch(url, { headers: tokenHeader(), signal: signal ? AbortSignal.any([signal, limit]) : limit });
        const answer = await (reply.ok ? reply.json() : reply.text());
        signal?.throwIfAborted();
        showLock(reply.status === 401);
        report(path, reply.ok ? "" : answer.slice(0, 160) || `Error ${reply.status}`);
        if (reply.ok) return answer;
      } catch {
        signal?.throwIfAborted();
        report(path, limit.aborted ? "The proxy is not answering. Retrying." : "Cannot reach the proxy. Retrying.");
      }
      await sleep(2 * POLL_MS);
    }
  } finally {
    signal?.removeEventListener("abort", forget);
  }
}

function report(path, problem) {
  if (problem) problems.set(path, problem);
  else problems.delete(path);
  const [text = "Live"] = problems.values();
  if ($("status").textContent !== text) $("status").textContent = $("status").title = text;
  $("status").className = problems.size ? "bad" : "good";
}
