// A plain text area, with a coloured copy of its text behind it.

import { html } from "../dom.js";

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

  constructor(storageKey, placeholder) {
    this.#area.placeholder = placeholder;
    this.#area.value = sessionStorage.getItem(storageKey) ?? "";
    this.#area.onscroll = () => this.#follow();
    this.#area.oninput = () => {
      this.#paint();
      sessionStorage.setItem(storageKey, this.#area.value.slice(0, 2 ** 20));
    };
    this.#paint();
  }

  /** The selection, or else everything. What stands before a selection is blanked, so that places stay right. */
  get sql() {
    const { value, selectionStart: start, selectionEnd: end } = this.#area;
    return start === end ? value : value.slice(0, start).replace(/[^\n]/gu, " ") + value.slice(start, end);
  }

  /** Adds the SQL at the end, and selects it if there is other text, so that it alone runs next. */
  append(sql) {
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
