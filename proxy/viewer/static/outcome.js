// How the open conversation went, the two buttons that say so, and the one that makes a case of it.

import { download, post } from "./api.js";
import { $, el, fill } from "./dom.js";
import { time } from "./format.js";

const SOURCES = new Map([["api", "posted"], ["import", "imported"], ["viewer", "given here"]]);
/** The feed whose conversation the buttons are of. */
let shown = null;
/** By feed: its last press, which the log may not show yet. A `success` of null takes one back. */
const pending = new WeakMap();
/** Of two presses the later one holds, so each waits for the one before. */
let sending = Promise.resolve();

/** What the log has of the buttons: true, false, or null if the outcome came from elsewhere. */
const pressed = ({ standing: { outcome } }) => (outcome?.source === "viewer" ? outcome.success : null);

/** The page shows an outcome only once the feed has read it back from the log. */
export function drawOutcome(name, feed) {
  if (feed !== shown) $("unsaved").hidden = true;
  shown = feed;
  $("standing").hidden = !feed.standing;
  fill($("given")); // A purged reason must not stay in the page, even hidden.
  if (!feed.standing) return;
  const { outcome, reported, by_user: isByUser } = feed.standing;
  for (const [id, success] of [["good", true], ["bad", false]]) {
    $(id).ariaPressed = pressed(feed) === success;
    $(id).title = pressed(feed) === success ? "Press again to take it back" : "";
    $(id).onclick = () => press(name, feed, success);
  }
  $("case").onclick = () => saveCase(name, feed);
  fill(
    $("given"),
    outcome ? given(outcome) : "No outcome yet.",
    reported && [" Reported: ", given(reported)],
    isByUser && " The split goes by user here, so an outcome holds for all of this user's unnamed chats.",
  );
}

/** A second press of one button takes the first back. */
function press(name, feed, success) {
  const last = pending.get(feed);
  const isInLog = !last || feed.askedAt > last.answeredAt;
  const mine = { success: (isInLog ? pressed(feed) : last.success) === success ? null : success, answeredAt: Infinity };
  pending.set(feed, mine);
  sending = sending.then(async () => {
    const problem = await post("outcome", { conversation: name, success: mine.success });
    mine.answeredAt = problem ? 0 : performance.now();
    showProblem(feed, problem);
  });
}

/** A case has the outcome, so it waits for the presses before it. */
async function saveCase(name, feed) {
  await sending;
  const file = `${name.split("\n")[0].replace(/[^\p{L}\p{N}_.-]+/gu, "_")}.json`;
  showProblem(feed, await download("case", { conversation: name }, file));
}

function showProblem(feed, problem) {
  $("unsaved").textContent = feed === shown ? problem : `For the conversation that was open before: ${problem}`;
  $("unsaved").hidden = !problem;
}

const given = ({ success, reason, source, ts }) => [
  success ? el("strong", "good", "Went well") : el("strong", "bad", "Went badly"),
  reason && [": ", el("bdi", "", reason)],
  ` (${SOURCES.get(source) ?? source}, `,
  time(ts),
  ").",
];
