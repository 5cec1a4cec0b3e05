// What stands above a conversation: its name, its badges and its totals.

import * as address from "./address.js";
import { $, badge, el, fill, isolated, link, stat } from "./dom.js";
import { ALL } from "./feed.js";
import { armName, cost, count, joined, nameOf, number, seconds, thinkingCost, thinkingTime, thinkingTokens, time, tokens } from "./format.js";
import { badgesIn } from "./kinds.js";
import { drawOutcome } from "./outcome.js";
import { isMadeUp } from "./row.js";
import { directed } from "./text.js";

/** Version 0.1 named an unnamed chat that parted from another by that one's name, and the turn. */
const BRANCH = /^([0-9a-f]{12}(?:-\d+-[0-9a-f]{6})*)-(\d+)-[0-9a-f]{6}$/m;
const isSpoken = (part) => part.type === "text" && part.role === "user" && part.text;
const hrefOf = (conversation, branch) => `#${new URLSearchParams({ conversation, ...(branch && { branch }) })}`;

/** `turns` are in order. `feed` says whether they are all of them. `toKind(key)` goes to the next such turn. */
export function drawHeading(name, turns, feed, words, toKind) {
  const ended = turns.filter((turn) => turn.end);
  const sums = {};
  for (const { figures } of ended) {
    for (const [key, value] of Object.entries(figures)) sums[key] = (sums[key] ?? 0) + value;
  }
  // A turn that was cut off has no figures, and was still billed.
  const cut = turns.filter(({ state }) => state && state !== "running").length;
  for (const key of ["dollars_unknown", "thinking_dollars_unknown", "tokens_unknown"]) sums[key] += cut;
  const thoughts = turns.reduce((total, turn) => total + turn.thoughts.length, 0);
  const user = ended.findLast(({ end }) => end.content?.user_id)?.end.content.user_id;
  const opening = isMadeUp(name) && !feed.more && ended[0]?.end.content?.input.find(isSpoken)?.text.slice(0, 200);

  fill($("name"), words.highlight(opening || nameOf(name)));
  directed($("name").parentNode);
  $("name").href = hrefOf(name, address.read("branch") && feed.branch);
  const badges = badgesIn(sums).map(({ key, colour, text }) => {
    const turn = ended.find(({ figures }) => figures[key]).first.id;
    const node = link(address.changed({ turn }), `badge ${colour}`, text);
    node.title = "Go to the next";
    node.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      toKind(key);
    };
    return node;
  });
  const known = joined(opening && name, user && `user ${isolated(user)}`);
  fill($("badges"), known && el("small", "", words.highlight(known)), feed.standing?.arm && badge("arm", armName(feed.standing.arm)), badges);
  fill(
    $("totals"),
    turns.length > 0 && stat(feed.more ? "Latest turns" : "Turns", number(turns.length), count(thoughts, "thought")),
    ended.length > 0 && [
      stat("Cost", cost(sums), tokens(sums)),
      stat("For thinking", thinkingCost(sums), thinkingTokens(sums)),
      stat("Time", seconds(sums.ms), thinkingTime(sums)),
    ],
  );
  $("partial").hidden = !feed.more || !turns.length;
  $("partial").textContent = feed.busy
    ? `These totals cover the latest ${count(turns.length, "turn")}. Looking for earlier ones…`
    : `These totals cover only the latest ${count(turns.length, "turn")}.`;
  $("wordless").hidden = !ended.length || ended.some(({ end }) => end.content);
  drawOutcome(name, feed);
  drawOthers(name, feed);
  drawBranch(turns.length > 0 && BRANCH.exec(name));
}

/** The conversation's other branches: a reply that was asked for again, or a side task. */
function drawOthers(name, { branch, others, otherCount, successor }) {
  $("others").hidden = !otherCount;
  $("others").classList.toggle("warn", branch === ALL);
  $("others-count").textContent =
    branch === ALL
      ? `These turns are of ${number(otherCount)} branches, and don't all follow one another`
      : `${number(otherCount)} other ${otherCount === 1 ? "branch" : "branches"}`;
  const to = (each) => address.changed({ conversation: name, branch: each, turn: null });
  $("left").hidden = !successor;
  $("to-successor").href = to(successor);
  const about = ({ turns, failed, last }) => joined(count(turns, "turn"), failed > 0 && `${number(failed)} failed`, last);
  const items = others.map((other) => link(to(other.branch), "", time(other.ts), el("span", "", about(other))));
  const all = branch !== ALL && link(to(ALL), "", "All its turns, as they were logged");
  fill($("others-list"), [...items, all].map((item) => item && el("li", "", item)));
}

function drawBranch(parts) {
  $("branch").hidden = !parts;
  if (!parts) return;
  const [, parent, at] = parts;
  const shared = at === "2" ? "Its first turn is" : `Its first ${number(at - 1)} turns are`;
  const rest = ", which opened in the same way. The totals above start after that.";
  fill($("branch"), `${shared} logged under `, link(hrefOf(parent), "", parent), rest);
}
