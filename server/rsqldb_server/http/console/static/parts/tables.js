// The list of tables beside the editor, and their names for completion.

import { html, update } from "../dom.js";
import { inert, sqlName } from "../words.js";
import { button, empty, notice } from "./blocks.js";

export class Tables {
  element = html("div", { class: "tables" });
  #names = [];
  #columns = new Map();

  /** `ask` gives the rows of a statement, and `run` runs one in the editor. */
  constructor(ask, run) {
    Object.assign(this, { ask, run });
  }

  async refresh() {
    try {
      const rows = await this.ask("SHOW TABLES");
      this.#names = rows.map((row) => row.name);
      this.#columns.clear();
      const open = new Set([...this.element.querySelectorAll("details[open]")].map((entry) => entry.dataset.name));
      const entries = rows.map((row) => this.#entry(row, open.has(row.name)));
      this.element.replaceChildren(html("div", {}, rows.length ? entries : empty("No tables yet", "CREATE TABLE says how to read a topic.")));
    } catch (fault) {
      this.element.replaceChildren(notice("bad", fault.message));
    }
  }

  /** The columns of the tables that some SQL names, and all tables. */
  async namesFor(sql) {
    const named = this.#names.filter((name) => sql.toLowerCase().includes(name.toLowerCase()));
    const columns = await Promise.all(named.map((name) => this.#describe(name).catch(() => [])));
    return [...columns.flat().map((column) => column.name), ...this.#names];
  }

  #describe(name) {
    if (!this.#columns.has(name)) this.#columns.set(name, this.ask(`DESCRIBE ${sqlName(name)}`));
    return this.#columns.get(name);
  }

  #entry({ name, kind }, open) {
    const body = html("div");
    const column = (each) => html("div", { class: "column" }, inert(each.name), html("small", {}, inert(each.type)));
    const action = (text, sql) => button(text, () => this.run(sql), { class: "quiet" });
    const select = `SELECT * FROM ${sqlName(name)}`;
    const actions = [action("Preview", `${select} LIMIT 100;`), action("Watch", `${select} EMIT CHANGES;`)];
    const ontoggle = ({ target }) =>
      target.open &&
      this.#describe(name).then(
        (columns) => update(body, columns.map(column), actions),
        (fault) => update(body, notice("bad", fault.message)),
      );
    const summary = html("summary", {}, inert(name), kind !== "topic" && html("small", {}, ` ${kind}`));
    return html("details", { "data-name": name, open, ontoggle }, summary, body);
  }
}
