// One result of a script: its rows, kept current, as a table and a chart.

import { html, update } from "../dom.js";
import { count, counted, inert, isNumeric, spelt } from "../words.js";
import { cellText, empty, table } from "./blocks.js";
import { Chart } from "./chart.js";

const MOST_KEPT_ROWS = 10_000;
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

/** Rows that change. Without a unique key, equal rows are counted. */
class Changing {
  total = 0;
  #entries = new Map();

  constructor(key, columns) {
    this.names = key ?? columns.map((column) => column.name);
  }

  take(changes) {
    for (const row of changes) {
      if (row._op === "-U") continue; // Its +U follows, and takes the same place.
      const identity = JSON.stringify(this.names.map((name) => row[name]));
      const change = { "+I": 1, "+U": 0, "-D": -1 }[row._op];
      const copies = (this.#entries.get(identity)?.copies ?? 0) + change;
      this.total += change;
      if (copies > 0) this.#entries.set(identity, { row, copies });
      else this.#entries.delete(identity);
    }
  }

  get rows() {
    const rows = [];
    for (const { row, copies } of this.#entries.values()) {
      for (let copy = 0; copy < copies; copy++) if (rows.push(row) === MOST_KEPT_ROWS) return rows;
    }
    return rows;
  }
}

export class Result {
  #summary = html("span", { class: "summary" });
  #table = html("div");
  #shown = ROWS_AT_FIRST;
  #timer = null;
  #ended = false;

  constructor({ columns, changes, key, endless, verbatim }) {
    this.columns = changes ? columns.slice(1) : columns;
    this.content = changes ? new Changing(key, this.columns) : new Appended(endless);
    Object.assign(this, { endless, verbatim });
    this.chart = new Chart(this.columns, () => this.#draw());
    const header = html("h2", {}, this.#summary, this.chart.toggle);
    this.element = html("section", { class: "card result" }, header, html("div", {}, this.#table, this.chart.element));
    this.#draw();
  }

  take(rows) {
    this.content.take(rows);
    this.#timer ??= setTimeout(() => this.#draw(), REDRAW_INTERVAL_MS);
  }

  end() {
    this.#ended = true;
    this.#draw();
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const { rows, total } = this.content;
    if (this.verbatim) {
      update(this.#summary, this.columns[0].name.replace(/^./, (first) => first.toUpperCase()));
      return update(this.#table, rows.map((row) => html("pre", {}, inert(row[this.columns[0].name]))));
    }
    const newestFirst = this.endless && this.content instanceof Appended && total > 1;
    const kept = rows.length < total && ` · the console keeps ${count(rows.length)} of them`;
    update(
      this.#summary,
      this.endless && !this.#ended && html("span", { class: "badge good" }, "live"),
      counted(total, "row"),
      html("small", {}, newestFirst && " · newest first", kept),
    );
    update(this.#table, this.#grid(rows.slice(0, this.#shown)), this.#footer(rows.length));
    this.chart.draw(rows);
  }

  #grid(rows) {
    const columns = this.columns.map(({ name, type }) => [
      [inert(name), html("small", {}, inert(type))],
      (row) => cellText(row[name] === null ? null : spelt(row[name])),
      isNumeric(type) ? "code number" : "code",
    ]);
    return table("Result", columns, rows);
  }

  #footer(rowCount) {
    if (!rowCount && this.#ended) return empty("No rows", "Nothing that has been written so far matches.");
    if (!rowCount) return empty("Waiting for rows", "They appear here as soon as there are any.");
    const onclick = () => {
      this.#shown *= 4;
      this.#draw();
    };
    return rowCount > this.#shown && html("button", { class: "quiet more", onclick }, "Show more rows");
  }
}
