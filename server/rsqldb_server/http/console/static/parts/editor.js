// A plain text area, with a coloured copy of its text behind it.

import { html } from "../dom.js";
import { Completion } from "./completion.js";

const MOST_COLOURED_CHARACTERS = 50_000;
const KEYWORDS = `ALL ALTER AND AS ASC BEGIN BETWEEN BY CASE CAST CHANGES CREATE CROSS DESC DESCRIBE DISTINCT DROP ELSE
EMIT END ENFORCED EXCEPT EXECUTE EXISTS EXPLAIN FALSE FOR FROM FULL FUNCTION GROUP HAVING IF IN INNER INSERT INTERSECT
INTERVAL INTO IS JOB JOBS JOIN KEY LEFT LIKE LIMIT MATERIALIZED NOT NULL OF ON OR ORDER OVER PARTITION PRIMARY PROPERTIES
QUALIFY REPLACE RESET RESUME RIGHT SELECT SET SHOW STATEMENT STOP SYSTEM_TIME TABLE TABLES TEMPORARY THEN TOPIC TOPICS
TRUE UNION USING VALUES VIEW WATERMARK WHEN WHERE WINDOW WITH`;
const TOKEN = new RegExp(
  String.raw`(?<comment>--.*|/\*[^]*?(?:\*/|$))|(?<string>'[^']*'?)|(?<name>"[^"]*"|\x60[^\x60]*\x60)` +
    String.raw`|\b(?<digits>\d[\d.]*)|\b(?<keyword>${KEYWORDS.split(/\s/).join("|")})\b`,
  "gi",
);

export function coloured(sql) {
  const pieces = [];
  let end = 0;
  for (const token of sql.slice(0, MOST_COLOURED_CHARACTERS).matchAll(TOKEN)) {
    const kind = Object.keys(token.groups).find((name) => token.groups[name]);
    pieces.push(sql.slice(end, token.index), html("span", { class: kind }, token[0]));
    end = token.index + token[0].length;
  }
  return [...pieces, sql.slice(end)];
}

export class Editor {
  #area = html("textarea", { "aria-label": "SQL", spellcheck: "false", autocapitalize: "off", wrap: "off" });
  #copy = html("pre", { "aria-hidden": "true" });
  #numbers = html("pre", { class: "line-numbers", "aria-hidden": "true" });
  element = html("div", { class: "editor" }, this.#numbers, html("div", {}, this.#copy, this.#area));

  /** The text before and after the part that failed when it was last run alone. */
  #around = null;

  /** `namesFor` takes the text, and gives the names of tables and columns to complete. */
  constructor(storageKey, placeholder, namesFor) {
    const words = async (text) => [...(await namesFor(text)), ...KEYWORDS.split(/\s/)];
    this.suggestions = new Completion(this.#area, words).element;
    this.#area.placeholder = placeholder;
    this.#area.value = sessionStorage.getItem(storageKey) ?? "";
    this.#area.onscroll = () => this.#follow();
    this.#area.oninput = () => {
      this.#paint();
      sessionStorage.setItem(storageKey, this.#area.value.slice(0, 2 ** 20));
    };
    this.#paint();
  }

  /** The selection; or the part that has just failed, while the cursor is in it; or else everything. */
  get chosen() {
    const { value, selectionStart: start, selectionEnd: end } = this.#area;
    if (start !== end) return this.#part(start, end);
    const { before, after } = this.#around ?? { before: "", after: "" };
    const [from, to] = [before.length, value.length - after.length];
    const isMended = value.startsWith(before) && value.endsWith(after) && from <= start && start <= to;
    if (isMended) return this.#part(from, to);
    // The mend may have been made elsewhere. Statements that ran before the failed part must not run again unasked.
    return (before.trim() && value.startsWith(before)) || (after.trim() && value.endsWith(after)) ? this.statement : this.#part(0, value.length);
  }

  /** The statement under the cursor, or the one that the cursor follows on its line. */
  get statement() {
    const { value, selectionStart: cursor } = this.#area;
    const bare = value.replace(TOKEN, (token) => token.replaceAll(";", " "));
    const ends = [...bare.matchAll(/(\b(?:EXECUTE\s+STATEMENT\s+SET\s+BEGIN|BEGIN\s+STATEMENT\s+SET)\b[^]*?;\s*END\s*)?;[ \t]*/gi)].map((end) => end.index + end[0].length);
    if (value.slice(ends.at(-1)).trim()) ends.push(value.length);
    const at = ends.findIndex((end) => cursor <= end);
    const [from, to] = at < 0 ? [ends.at(-2), ends.at(-1)] : [ends[at - 1], ends[at]];
    return this.#part(from ?? 0, to ?? 0);
  }

  /** What stands before the part is blanked, so that places stay right. */
  #part(start, end) {
    const { value } = this.#area;
    const [before, after] = [value.slice(0, start), value.slice(end)];
    return { sql: before.replace(/[^\n]/gu, " ") + value.slice(start, end), before, after };
  }

  /** Takes the part that has failed, or null. */
  set failed(part) {
    this.#around = part;
  }

  /** Adds the SQL at the end, and selects it if there is other text, so that it alone runs next. */
  append(sql) {
    this.#around = null;
    const before = this.#area.value.trimEnd();
    this.#area.value = before ? `${before}\n\n${sql}` : sql;
    this.#area.oninput();
    this.#area.focus();
    this.#area.setSelectionRange(before ? before.length + 2 : sql.length, this.#area.value.length);
    this.#area.scrollTop = this.#area.scrollHeight;
  }

  moveTo(line, column) {
    const lines = this.#area.value.split("\n", line);
    lines.push([...lines.pop()].slice(0, column - 1).join(""));
    const offset = lines.join("\n").length;
    this.#area.setSelectionRange(offset, offset);
    this.#area.focus();
  }

  #paint() {
    const { value } = this.#area;
    this.#copy.replaceChildren(...coloured(value), "\n\n");
    this.#numbers.textContent = `${value.split("\n").map((_, at) => at + 1).join("\n")}\n\n`;
    this.#follow();
  }

  #follow() {
    this.#copy.scrollTop = this.#numbers.scrollTop = this.#area.scrollTop;
    this.#copy.scrollLeft = this.#area.scrollLeft;
  }
}
