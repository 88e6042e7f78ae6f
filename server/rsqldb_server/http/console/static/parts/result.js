// One result of a script: its rows, kept current, as a table and a chart.

import { html, update } from "../dom.js";
import { count, counted, inert, isNumeric, spelt, valueIn } from "../words.js";
import { button, cellText, empty, table } from "./blocks.js";
import { Chart } from "./chart.js";
import { download } from "./download.js";

const MOST_KEPT_ROWS = 100_000;
const ROWS_AT_FIRST = 200;
const REDRAW_INTERVAL_MS = 250;

/** Rows that only come. Of too many, a live query keeps the last and another the first. */
class Appended {
  total = 0;
  #rows = [];

  constructor(endless) {
    this.endless = endless;
  }

  take(rows) {
    this.total += rows.length;
    const all = this.#rows.concat(rows);
    this.#rows = this.endless ? all.slice(-MOST_KEPT_ROWS) : all.slice(0, MOST_KEPT_ROWS);
  }

  get rows() {
    return this.endless ? this.#rows.toReversed() : this.#rows;
  }
}

/** Orders two values of one column. Whole numbers may have more digits than a double. */
function compare(a, b) {
  const numeric = (value) => (/^-?\d+$/.test(value.rawJSON) ? BigInt(value.rawJSON) : Number(value.rawJSON));
  const [x, y] = [a, b].map((value) => (JSON.isRawJSON(value) ? numeric(value) : value));
  return x < y ? -1 : x > y ? 1 : 0;
}

const inOrder = (order) => (one, other) => {
  for (const { column, descending, nulls_last: nullsLast } of order) {
    const [a, b] = [valueIn(one, column), valueIn(other, column)];
    const result = a === null || b === null ? ((a === null) - (b === null)) * (nullsLast ? 1 : -1) : compare(a, b) * (descending ? -1 : 1);
    if (result) return result;
  }
  return 0;
};

/** Rows that change. Without a unique key, equal rows are counted. */
class Changing {
  total = 0;
  #entries = new Map();

  constructor(key, columns, order) {
    this.names = key ?? [...columns.map((column) => column.name), ...order.map((sort) => sort.column)];
    this.order = order;
  }

  take(changes) {
    for (const row of changes) {
      const op = valueIn(row, "_op");
      if (op === "-U") continue; // Its +U follows, and takes the same place.
      const identity = JSON.stringify(this.names.map((name) => valueIn(row, name)));
      const change = { "+I": 1, "+U": 0, "-D": -1 }[op];
      const copies = (this.#entries.get(identity)?.copies ?? 0) + change;
      this.total += change;
      if (copies > 0) this.#entries.set(identity, { row, copies });
      else this.#entries.delete(identity);
    }
  }

  get rows() {
    const rows = [];
    for (const { row, copies } of this.#entries.values()) {
      for (let copy = 0; copy < copies; copy++) rows.push(row);
    }
    return this.order.length ? rows.sort(inOrder(this.order)) : rows;
  }
}

export class Result {
  #summary = html("span", { class: "summary" });
  #table = html("div");
  #shown = ROWS_AT_FIRST;
  #timer = null;
  #outcome = null;
  #silentS = 0;

  constructor({ columns, changes, key, endless, verbatim, order = [] }) {
    this.columns = changes ? columns.slice(1) : columns;
    this.content = changes ? new Changing(key, this.columns, order) : new Appended(endless);
    Object.assign(this, { endless, verbatim });
    this.chart = new Chart(this.columns, () => this.#draw());
    const save = (format) => button(format.toUpperCase(), () => download(format, this.columns, this.content.rows), { "aria-label": `Download as ${format.toUpperCase()}`, title: "Download" });
    const header = html("h2", {}, this.#summary, !verbatim && ["csv", "jsonl"].map(save), this.chart.toggle);
    this.element = html("section", { class: "card result" }, header, html("div", {}, this.#table, this.chart.element));
    this.#draw();
  }

  take(rows) {
    this.content.take(rows);
    this.#timer ??= setTimeout(() => this.#draw(), REDRAW_INTERVAL_MS);
  }

  /** The outcome is "done", "stopped" or "failed". The first counts. */
  end(outcome) {
    this.#outcome ??= outcome;
    this.#draw();
  }

  /** For how many seconds the server has not answered, or 0. */
  set silentS(seconds) {
    if (seconds === this.#silentS) return;
    this.#silentS = seconds;
    this.#draw();
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const { rows, total } = this.content;
    if (this.verbatim) {
      update(this.#summary, this.columns[0].name.replace(/^./, (first) => first.toUpperCase()));
      return update(this.#table, rows.map((row) => html("pre", {}, inert(valueIn(row, this.columns[0].name)))));
    }
    const newestFirst = this.endless && this.content instanceof Appended && total > 1;
    const kept = rows.length < total && ` · the console keeps ${count(rows.length)} of them`;
    update(
      this.#summary,
      this.#badge(),
      counted(total, "row"),
      html("small", {}, newestFirst && " · newest first", kept),
    );
    update(this.#table, this.#grid(rows.slice(0, this.#shown)), this.#footer(rows.length));
    this.chart.draw(rows);
  }

  #badge() {
    const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);
    if (this.#outcome === "failed") return badge("bad", "failed");
    if (this.#outcome) return this.#outcome === "stopped" && badge("", this.endless ? "stopped" : "incomplete");
    if (this.#silentS) return badge("warn", `no answer for ${this.#silentS} s`);
    return this.endless && badge("good", "live");
  }

  #grid(rows) {
    const columns = this.columns.map(({ name, type }) => [
      [inert(name), html("small", {}, inert(type))],
      (row) => cellText(valueIn(row, name) === null ? null : spelt(valueIn(row, name))),
      isNumeric(type) ? "code number" : "code",
    ]);
    return table("Result", columns, rows);
  }

  #footer(rowCount) {
    if (!rowCount && this.#outcome === "done") return empty("No rows", "Nothing that has been written so far matches.");
    if (!rowCount && this.#outcome) return empty("No result", `The query ${this.#outcome === "failed" ? "failed" : "was stopped"} before it gave a row.`);
    if (!rowCount) return empty("Waiting for rows", "They appear here as soon as there are any.");
    const onclick = () => {
      this.#shown *= 4;
      this.#draw();
    };
    return rowCount > this.#shown && html("button", { class: "quiet more", onclick }, "Show more rows");
  }
}
