// Texts from a conversation: prose with its code kept aligned, and long data folded.

import { RIGHT_TO_LEFT, el } from "./dom.js";
import { count, number } from "./format.js";

/** A fence has at most the name of a language after it. Any other line of backticks is text. */
const OPENING_FENCE = /^ *```([\w+#.-]*)\s*$/;
const CLOSING_FENCE = /^ *```\s*$/;
const COLUMNS = /[^\s.!?] {2,}\S|\S *\t/;
/** An indented line that is not an item of a list. It is taken for code, unless there is a sentence. */
const INDENTED = /^(?: {2,}| ?\t+)(?![-*•] |\d+[.)] )\S/m;
const SENTENCE = /(?: \p{L}+[,.]?){6}/u;
const TABLE_ROW = /^ *\|.*\|$/m;
/** Nobody lines up a longer line by hand, so it is prose, however it is indented. */
const LONG_LINE = /.{100}/;
/** An escaped backslash, or the escape of a character beyond ASCII and the control codes. */
const ESCAPE = /\\\\|\\u(?!00[0-9])([0-9a-f]{4})/gi;
/** The tokens of JSON. The last string may be cut off. */
const TOKEN = /"(?:[^"\\]|\\.)*(?:"|\\?$)|[{}[\],:]|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null/g;
const isValue = (token) => token !== undefined && !"{}[],:".includes(token);
/** Control codes, spaces and marks of direction, which a reader would not see. */
const UNSEEN = /[\p{Cc}\p{Cf}\p{Z}]/u;
/** A quote right after a letter opens nothing. It is an apostrophe, or ends a string that was cut. */
const QUOTED = /(?<![\p{L}\p{N}])("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')/u;
const MAX_DEPTH = 20;

/**
 * The tokens of a JSON object or array, and null for any other text. It is never parsed, because
 * that would round long numbers and fail on a text that was cut.
 */
function jsonTokens(text) {
  if (!/^\s*[{[]/.test(text) || text.replace(TOKEN, "").trim()) return null;
  const tokens = text.match(TOKEN);
  return tokens.some((token, index) => isValue(token) && isValue(tokens[index + 1])) ? null : tokens;
}

/** `json.dumps` writes `ã` as `\u00e3`. The reader wants the letter. */
function unescaped(text) {
  if (!text.includes("\\u") || !jsonTokens(text)) return text;
  const letter = (found, code) => {
    const character = code && String.fromCharCode(parseInt(code, 16));
    return character && !UNSEEN.test(character) ? character : found;
  };
  return text.replace(ESCAPE, letter).toWellFormed();
}

function isAligned(lines) {
  if (TABLE_ROW.test(lines)) return true;
  if (LONG_LINE.test(lines)) return false;
  return COLUMNS.test(lines) || (INDENTED.test(lines) && !SENTENCE.test(lines));
}

/** The text in runs of `lines`. A fenced one has a `language`, which may be empty. */
function runsOf(text) {
  const runs = [{ lines: [] }];
  for (const line of text.split("\n")) {
    const run = runs.at(-1);
    const fence = ("language" in run ? CLOSING_FENCE : OPENING_FENCE).exec(line);
    if (!fence) run.lines.push(line);
    else runs.push("language" in run ? { lines: [] } : { lines: [], language: fence[1] });
  }
  return runs;
}

/** Give `node` the direction of most of the words that `text` has outside quotes. The first may be a code. */
export function directed(node, text = node.textContent) {
  node.dir = "auto";
  if (!RIGHT_TO_LEFT.test(text)) return node;
  const unquoted = text.split(QUOTED).filter((_, index) => index % 2 === 0);
  const all = unquoted.join(" ").split(/\s+/).filter((word) => /\p{L}/u.test(word));
  const share = all.filter((word) => RIGHT_TO_LEFT.test(word)).length / all.length;
  if (share > 0.5) node.dir = "rtl";
  if (share < 0.5) node.dir = "ltr";
  return node;
}

/** `draw(text)`, with each line in its own direction. */
function byLine(text, draw) {
  if (!RIGHT_TO_LEFT.test(text)) return draw(text);
  return text.split(/(?<=\n)/).map((line) => directed(el("span", "text-line", draw(line))));
}

export function prose(text, words) {
  const code = (lines) => Object.assign(directed(el("pre", "code aligned", words.highlight(lines))), { tabIndex: 0 });
  const plain = (lines) => el("p", "", byLine(lines, (line) => words.highlight(line)));
  const paragraph = (lines) => (lines.includes("\n") && isAligned(lines) ? code(lines) : plain(lines));
  return runsOf(text).map(({ lines, language }) => {
    const whole = lines.join("\n");
    if (language !== undefined) return [language && el("small", "language", words.highlight(language)), code(whole)];
    const paragraphs = whole.split(/\n\s*\n/).map((each) => each.replace(/^\n+|\n+$/g, ""));
    return paragraphs.filter(Boolean).map(paragraph);
  });
}

/** JSON with one value to a line, and any other text as it is. */
function indented(text) {
  const tokens = !text.trim().includes("\n") && jsonTokens(text);
  if (!tokens) return text;
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.max(0, Math.min(depth, MAX_DEPTH)))}`;
  const pieces = tokens.map((token, index, all) => {
    if (token === "{" || token === "[") return "}]".includes(all[index + 1]) ? token : (depth++, token + newLine());
    if (token === "}" || token === "]") return "{[".includes(all[index - 1]) ? token : (depth--, newLine() + token);
    return token === "," ? token + newLine() : token === ":" ? ": " : token;
  });
  return pieces.join("");
}

/** A call's arguments, with room between them. */
export const spaced = (text) => jsonTokens(text)?.map((token) => (",:".includes(token) ? `${token} ` : token)).join("") ?? text;

/** Data, in which right-to-left strings keep their places. Two side by side would be drawn swapped. */
export function values(text, words) {
  if (!RIGHT_TO_LEFT.test(text)) return words.highlight(text);
  const string = (piece) => directed(el("bdi", "", words.highlight(piece)), piece.slice(1, -1));
  return text.split(QUOTED).map((piece, index) => (index % 2 ? string(piece) : words.highlight(piece)));
}

/** A call's arguments or a tool's result. Past `limit` characters it is folded. */
export function data(escaped, words, limit) {
  const text = unescaped(escaped);
  const lines = text.split("\n", 6).length;
  const draw = (whole) => byLine(whole, (line) => values(line, words));
  if (text.length <= limit && lines < 6) return el("pre", lines > 1 ? "code" : "data", draw(text));
  return folded(text, words, "data", () =>
    Object.assign(el("pre", "code", draw(indented(text))), { tabIndex: 0 }),
  );
}

/** The start of `text`, or the place of a match. `whole()` is built when it is first opened. */
export function folded(text, words, className, whole) {
  const preview = directed(el("span", `preview ${className}`, values(words.excerpt(text, 400), words)));
  // A word further on is out of the preview's reach, but must still lead to this turn.
  const shown = words.foundIn(preview.textContent.slice(0, 100));
  const inside = words.foundIn(text).filter((word) => !shown.includes(word));
  const further = inside.map((word, index) => [index ? " " : ", with ", el("mark", "", word)]);
  const hint = el("span", "hint", count(text.length, "character"), further);
  const node = el("details", "", el("summary", "", preview, hint));
  node.build = () => node.children.length > 1 || node.append(...[whole()].flat(Infinity).filter(Boolean));
  node.addEventListener("toggle", node.build);
  return node;
}

export function unfold(details) {
  details.build();
  details.open = true;
}

/** Open each folded text within `node` that has a match, and scroll it to the first. */
export function unfoldMatches(node) {
  for (const details of node.querySelectorAll("details:has(mark):not([open])")) {
    unfold(details);
    const mark = details.querySelector("pre mark");
    const box = mark?.closest("pre");
    if (box) box.scrollTop += mark.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
  }
}

export const cutNote = ({ cut }) => cut > 0 && el("em", "", `${number(cut)} more characters were not logged`);
