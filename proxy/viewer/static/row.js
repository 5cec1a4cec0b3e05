// One conversation in the list.

import { badge, el, fill } from "./dom.js";
import { armName, count, joined, nameOf, policyName, time } from "./format.js";
import { badgesIn } from "./kinds.js";
import { directed, values } from "./text.js";

/** A name that the proxy or a program made up says less than the user's first words. */
export const isMadeUp = (name) => /^[0-9a-f][0-9a-f-]{11,}$/im.test(name);

/** Returns the row's `node` and `link`, which are those of `before` if it is given. */
export function drawRow(row, words, before) {
  const link = before?.link ?? el("a");
  const byOpening = isMadeUp(row.name) && row.opening;
  const title = byOpening ? row.opening : nameOf(row.name);
  // Chats that open alike are told apart by how they went on.
  const text = row.excerpt || (byOpening ? row.last : row.opening || row.thought);
  const counted = (value, noun) => value > 0 && count(value, noun);
  const sizes = joined(counted(row.turns, "turn"), counted(row.thoughts, "thought"));
  const badges = [
    row.success !== null && (row.success ? badge("good", "✓ went well") : badge("bad", "✗ went badly")),
    row.arm && badge("arm", armName(row.arm)),
    ...badgesIn(row.badges).map(({ colour, text }) => badge(colour, text)),
  ].filter(Boolean);
  const [route, policy, model] = row.about;
  // A row does not name the policy's version, and `none` means little without it.
  const about = [route, policy === "none" ? (row.is_off ? policyName(policy, "") : "No policy") : policy, model];
  fill(
    link,
    el("span", "line", directed(el("strong", byOpening && !text && "excerpt", words.highlight(title))), time(row.ts)),
    text && directed(el("span", "excerpt", values(text, words))),
    el("span", "line", el("small", "", joined(sizes, about))),
    badges.length > 0 && el("span", "badges", badges),
  );
  return { link, node: before?.node ?? el("li", "", link) };
}
