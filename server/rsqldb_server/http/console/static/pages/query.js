// The SQL editor and its results. The page outlasts a visit to another, so a live query goes on.

import { events, path, rowsOf, send } from "../api.js";
import { html, update } from "../dom.js";
import { card, empty, link, notice } from "../parts/blocks.js";
import { Editor } from "../parts/editor.js";
import { Result } from "../parts/result.js";
import { duration, inert, sqlName } from "../words.js";

const EXAMPLE = `CREATE TEMPORARY TABLE IF NOT EXISTS rolls (face INT) WITH (
    'connector' = 'datagen', 'rows-per-second' = '20', 'fields.face.min' = '1', 'fields.face.max' = '6'
);
SELECT CONCAT('face ', CAST(face AS STRING)) AS face, COUNT(*) AS times FROM rolls GROUP BY 1 EMIT CHANGES;`;

const editor = new Editor("rsqldb.draft", "SELECT * FROM ... EMIT CHANGES;");
const runButton = html("button", { class: "primary", onclick: () => run(editor.sql) }, "Run");
const stopButton = html("button", { disabled: true, onclick: () => running?.abort() }, "Stop");
const status = html("span", { class: "status", role: "status" });
const tables = html("div", { class: "tables" });
const example = html("button", { onclick: () => appendAndRun(EXAMPLE) }, "Try an example");
const advice = "SELECT answers for the data so far. Add EMIT CHANGES to keep the answer current. INSERT … SELECT starts a job.";
const output = html("div", { class: "stack" }, html("div", { class: "card" }, empty("Results appear here", advice, example)));
const hint = html("small", {}, html("kbd", {}, "Ctrl"), " ", html("kbd", {}, "Enter"), " runs the selection, or all");
const toolbar = html("div", { class: "toolbar" }, runButton, stopButton, status, hint);
const page = html(
  "div",
  { class: "query", onkeydown },
  html("div", { class: "stack" }, html("h1", { class: "unseen" }, "Query"), html("div", { class: "card" }, editor.element, toolbar), output),
  card("Tables", tables),
);

let session = null;
let running = null;

export function queryPage() {
  listTables();
  return page;
}

function onkeydown(event) {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    run(editor.sql);
  }
}

function appendAndRun(sql) {
  editor.append(sql);
  run(editor.sql);
}

/** A session keeps SET and temporary tables. One that the server has forgotten is replaced. */
async function inSession(work) {
  for (let attempt = 0; ; attempt++) {
    const current = (session ??= send("POST", "/sessions").then(async (reply) => (await reply.json()).session));
    const name = await current.catch((fault) => {
      session = null;
      throw fault;
    });
    try {
      return await work(name);
    } catch (fault) {
      if (attempt || !fault.message.startsWith("there is no such session")) throw fault;
      if (session === current) {
        session = null;
        output.append(notice("warn", "The server has ended this session, so its SET and temporary tables are gone."));
      }
    }
  }
}

async function run(sql) {
  if (!sql.trim()) return update(status, "Type some SQL first.");
  running?.abort();
  const mine = (running = new AbortController());
  const startMs = performance.now();
  stopButton.disabled = false;
  output.replaceChildren();
  update(status, "Running…");
  let outcome = "Done in";
  try {
    await inSession((name) => show(events(sql, { session: name, file: "editor" }, mine.signal)));
  } catch (fault) {
    outcome = mine.signal.aborted ? "Stopped after" : "Failed after";
    if (!mine.signal.aborted) showFault(fault);
  }
  if (running !== mine) return;
  stopButton.disabled = true;
  update(status, `${outcome} ${duration(performance.now() - startMs)}`);
  if (!output.hasChildNodes() && !mine.signal.aborted) output.append(notice("good", "The script ran. It gives no rows."));
  listTables();
}

async function show(script) {
  let result = null;
  let jobs = [];
  const tellOfJobs = () => output.append(...jobs.splice(0).map(jobNotice));
  try {
    for await (const event of script) {
      if (event.event === "start") jobs = event.jobs.filter((job) => !job.once);
      if (event.event === "note") output.append(notice("", event.text));
      if (event.event === "warning") output.append(notice("warn", event.text));
      if (event.event === "rows") result.take(event.rows);
      if (event.event === "end") result.end();
      if (event.event === "columns") {
        if (event.endless) tellOfJobs();
        if (event.endless) listTables();
        output.append((result = new Result(event)).element);
      }
    }
    tellOfJobs();
  } finally {
    result?.end();
  }
}

function jobNotice({ name, change }) {
  const news = { new: "has started", changed: "has been changed", unchanged: "exists already" }[change];
  return html("div", { class: "notice good" }, "Job ", link("jobs", name), ` ${news}.`);
}

function showFault(fault) {
  output.append(html("pre", { class: "notice bad", role: "alert" }, inert(fault.message)));
  if (fault.file === "editor") editor.moveTo(fault.line, fault.column);
}

async function listTables() {
  try {
    const rows = await inSession((name) => rowsOf("SHOW TABLES", name));
    const open = new Set([...tables.querySelectorAll("details[open]")].map((entry) => entry.dataset.name));
    const entries = rows.map((row) => tableEntry(row, open.has(row.name)));
    tables.replaceChildren(html("div", {}, rows.length ? entries : empty("No tables yet", "CREATE TABLE says how to read a topic.")));
  } catch (fault) {
    tables.replaceChildren(notice("bad", fault.message));
  }
}

function tableEntry({ name, kind }, open) {
  const body = html("div");
  const column = (each) => html("div", { class: "column" }, inert(each.name), html("small", {}, inert(each.type)));
  const action = (text, sql) => html("button", { class: "quiet", onclick: () => appendAndRun(sql) }, text);
  const select = `SELECT * FROM ${sqlName(name)}`;
  const actions = [action("Preview", `${select} LIMIT 100;`), action("Watch", `${select} EMIT CHANGES;`)];
  const ontoggle = ({ target }) =>
    target.open &&
    inSession((session) => rowsOf(`DESCRIBE ${sqlName(name)}`, session)).then(
      (columns) => update(body, columns.map(column), actions),
      (fault) => update(body, notice("bad", fault.message)),
    );
  const summary = html("summary", {}, inert(name), kind !== "topic" && html("small", {}, ` ${kind}`));
  return html("details", { "data-name": name, open, ontoggle }, summary, body);
}

addEventListener("pagehide", async () => {
  const ending = session;
  session = null;
  if (ending) send("DELETE", path`/sessions/${await ending}`, { keepalive: true }).catch(() => {});
});
