// The SQL editor and its results. The page outlasts a visit to another, so a live query goes on.

import { path, rowsOf, send } from "../api.js";
import { html, update } from "../dom.js";
import { button, card, link, notice } from "../parts/blocks.js";
import { Editor } from "../parts/editor.js";
import { Result } from "../parts/result.js";
import { startCard, upload } from "../parts/start.js";
import { Tables } from "../parts/tables.js";
import { events } from "../script.js";
import { counted, duration, inert } from "../words.js";

const MOST_SILENT_S = 5;
const JOB_NEWS = { new: "has started", unchanged: "exists already", rebuilt: "is being rebuilt" };

const tables = new Tables((sql) => inSession((name) => rowsOf(sql, name)), appendAndRun);
const editor = new Editor("rsqldb.draft", "SELECT * FROM ... EMIT CHANGES;", (sql) => tables.namesFor(sql));
const runButton = button("Run", () => run(editor.chosen), { class: "primary" });
const stopButton = html("button", { disabled: true, onclick: () => running?.abort() }, "Stop");
const status = html("span", { class: "status", role: "status" });
const output = html("div", { class: "stack" });
const keys = (...names) => names.map((name) => [html("kbd", {}, name), " "]);
const hint = html("small", {}, keys("Ctrl", "Enter"), "runs the selection, or all; with ", keys("Shift"), "one statement. ", keys("Tab"), "completes.");
const toolbar = html("div", { class: "toolbar" }, runButton, stopButton, status, hint);
const page = html(
  "div",
  { class: "query" },
  html("div", { class: "stack" }, html("h1", { class: "unseen" }, "Query"), html("div", { class: "card" }, editor.element, editor.suggestions, toolbar), output),
  card("Tables", tables.element),
);

let session = null;
let running = null;

export function queryPage(signal) {
  tables.refresh();
  if (!running) output.replaceChildren(startCard(appendAndRun, takeFile));
  addEventListener("keydown", onKey, { signal });
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(), { signal });
  addEventListener("drop", onDrop, { signal });
  return page;
}

/** Adds SQL to the editor, for the user to read and then run. */
export function openInEditor(sql) {
  addEventListener("hashchange", () => editor.append(sql), { once: true });
  location.hash = "#/query";
}

function onKey(event) {
  if (document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    if (!event.repeat) run(event.shiftKey ? editor.statement : editor.chosen);
  }
}

function onDrop(event) {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  takeFile(event.dataTransfer.files[0]);
}

async function takeFile(file) {
  update(status, `Reading ${inert(file.name)}…`);
  try {
    const [sql, notices] = await upload(file);
    appendAndRun(sql);
    output.prepend(...notices);
  } catch (fault) {
    update(status);
    showFault(fault);
  }
}

function appendAndRun(sql) {
  editor.append(sql);
  run(editor.chosen);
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

async function run(part) {
  if (!part.sql.trim()) return update(status, "Type some SQL first.");
  running?.abort();
  const mine = (running = new AbortController());
  const startMs = performance.now();
  stopButton.disabled = false;
  output.replaceChildren();
  update(status, "Running…");
  mine.signal.onabort = () => running === mine && !stopButton.disabled && update(status, "Stopping…");
  let [outcome, failure] = ["Done in", null];
  try {
    await inSession((name) => show(events(part.sql, { session: name, file: "editor" }, mine.signal), mine.signal));
  } catch (fault) {
    [outcome, failure] = mine.signal.aborted ? ["Stopped after", null] : ["Failed after", fault];
  }
  if (running !== mine) return;
  editor.failed = failure && part;
  stopButton.disabled = true;
  update(status, `${outcome} ${duration(performance.now() - startMs)}`);
  if (failure) showFault(failure);
  else if (!output.hasChildNodes()) output.append(mine.signal.aborted ? notice("", "The script was stopped, and its remaining statements were skipped.") : notice("good", "The script ran. It gives no rows."));
  tables.refresh();
}

async function show(script, signal) {
  let [result, jobs, heardMs] = [null, [], performance.now()];
  const [missingTopics, rejects] = [new Map(), html("div")];
  const tellOfJobs = () => output.append(...jobs.splice(0).map(jobNotice));
  const watch = setInterval(() => {
    const silentS = Math.floor((performance.now() - heardMs) / 1000);
    if (result) result.silentS = silentS >= MOST_SILENT_S ? silentS : 0;
  }, 1000);
  let outcome = "failed";
  try {
    for await (const event of script) {
      heardMs = performance.now();
      if (event.event === "start") jobs = event.jobs.filter((job) => !job.once);
      if (event.event === "note") {
        const element = output.appendChild(notice("", event.text));
        const [, topic] = event.text.match(/^nothing has been written to the topic (\S+) yet/) ?? [];
        if (topic) missingTopics.set(topic, element);
      }
      // A live query's rejects are one notice, which its progress keeps current.
      if (event.event === "warning" && !(result?.endless && /^the query at \S+ rejected /.test(event.text))) output.append(notice("warn", event.text));
      if (event.event === "progress" && result?.endless) {
        update(rejects, event.rejected > 0 && notice("warn", [`The query has rejected ${counted(event.rejected, "row")}.`, ...event.reasons].join("\n  ")));
        if (event.read) missingTopics.forEach(removeOnceWritten);
      }
      if (event.event === "rows") result.take(event.rows);
      if (event.event === "end") result.end("done");
      if (event.event === "columns") {
        if (event.endless) tellOfJobs();
        if (event.endless) tables.refresh();
        output.append(rejects, (result = new Result(event)).element);
      }
    }
    tellOfJobs();
    outcome = "done";
  } finally {
    clearInterval(watch);
    result?.end(signal.aborted ? "stopped" : outcome);
  }
}

async function removeOnceWritten(element, topic, notices) {
  if (!(await send("GET", path`/topics/${topic}`).catch(() => null))) return;
  element.remove();
  notices.delete(topic);
}

function jobNotice({ name, change }) {
  return html("div", { class: "notice good" }, "Job ", link("jobs", name), ` ${JOB_NEWS[change] ?? "has been changed"}.`);
}

function showFault(fault) {
  if (fault.file === "editor") editor.moveTo(fault.line, fault.column);
  output.appendChild(html("pre", { class: "notice bad", role: "alert" }, inert(fault.message))).scrollIntoView({ block: "nearest" });
}

addEventListener("pagehide", async () => {
  const ending = session;
  session = null;
  if (ending) send("DELETE", path`/sessions/${await ending}`, { keepalive: true }).catch(() => {});
});
