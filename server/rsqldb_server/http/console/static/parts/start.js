// The first screen: three ways to a table.

import { get, mayWrite, path, send } from "../api.js";
import { html, update } from "../dom.js";
import { counted, inert, sqlName, sqlText } from "../words.js";
import { button, empty, notice } from "./blocks.js";

const MOST_TOPICS = 8;
const EXAMPLE = `CREATE TEMPORARY TABLE IF NOT EXISTS rolls (face INT) WITH (
    'connector' = 'datagen', 'rows-per-second' = '20', 'fields.face.min' = '1', 'fields.face.max' = '6'
);
SELECT CONCAT('face ', CAST(face AS STRING)) AS face, COUNT(*) AS times FROM rolls GROUP BY 1 EMIT CHANGES;`;
const ADVICE = "SELECT answers for the data so far. Add EMIT CHANGES to keep the answer current.";

const plainName = (name) => name.replace(/[^A-Za-z\d_]+/g, "_").replace(/^(?=\d|$)/, "t_");
const preview = (table) => `SELECT * FROM ${sqlName(table)} LIMIT 100;`;

/** Makes a table of a file. It gives the SQL that shows the table, and notices. */
export async function upload(file) {
  const [, stem, ending] = file.name.match(/^(.*?)\.([a-z]+(?:\.(?:gz|zst))?)$/i) ?? [];
  if (!ending) throw new Error(`${file.name} has no ending, such as .csv, that tells its format.`);
  const reply = await send("POST", path`/tables/${plainName(stem)}`, { body: file, query: { ending: ending.toLowerCase() } });
  const { table, rows, warnings } = await reply.json();
  return [preview(table), [notice("good", `The table ${table} has the ${counted(rows, "row")} of ${file.name}.`), ...warnings.map((text) => notice("warn", text))]];
}

export function startCard(run, takeFile) {
  const card = html("div", { class: "card" }, empty("Results appear here", ADVICE));
  const way = (title, advice, ...controls) => html("div", {}, html("h3", {}, title), html("p", {}, advice), controls);
  const declare = (topic) => `CREATE TABLE IF NOT EXISTS ${sqlName(plainName(topic))} WITH ('topic' = ${sqlText(topic)});\n${preview(plainName(topic))}`;
  const offer = ([may, topics]) => {
    if (!may) return;
    const chooser = html("input", { type: "file", "aria-label": "File", onchange: ({ target }) => target.files[0] && takeFile(target.files[0]) });
    const choices = topics.filter((each) => each.messages).slice(0, MOST_TOPICS).map(({ topic }) => button(inert(topic), () => run(declare(topic))));
    const ways = [
      way("Start with a file", "Drop a CSV, JSON or Parquet file on this page, or choose one. It becomes a table.", chooser),
      way("Start with a topic", choices.length ? "Its columns are inferred from its messages." : "No topic has messages yet.", choices),
      way("Start with made-up data", ADVICE, button("Try an example", () => run(EXAMPLE))),
    ];
    card.replaceChildren(html("div", { class: "start" }, ways));
  };
  Promise.all([mayWrite(), get("/topics")]).then(offer, (fault) => update(card, notice("bad", fault.message)));
  return card;
}
