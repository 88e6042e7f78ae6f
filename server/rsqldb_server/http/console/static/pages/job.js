// One job: its rates, topology and diagnosis.

import { get, mayWrite, path, poll, send } from "../api.js";
import { html, update } from "../dom.js";
import { back, badge, button, card, confirmed, empty, faultBox, figure, heading, link, notice, table } from "../parts/blocks.js";
import { coloured } from "../parts/editor.js";
import { Rates, sparkline } from "../parts/rates.js";
import { topology } from "../parts/topology.js";
import { openInEditor } from "./query.js";
import { count, counted, inert, moment, rate, size, sqlText } from "../words.js";

const DIAGNOSIS_INTERVAL_MS = 5000; // It reads a sample of the job's input.
const NAME = String.raw`'(?:[^']|'')*'`;
const STATEMENT = new RegExp(
  [
    String.raw`SET 'pipeline\.on-change' = '\w+'`,
    String.raw`REWIND JOB ${NAME} TO EARLIEST CONFIRM(?:; RESUME JOB ${NAME})?`,
    String.raw`(?:RESUME|STOP|DROP|REPLAY REJECTS FOR) JOB ${NAME}(?: WITH DRAIN| SKIP EXPIRED)?`,
    String.raw`REFRESH MATERIALIZED VIEW (?:\w+|\x60(?:[^\x60]|\x60\x60)*\x60)`,
    String.raw`SELECT \* FROM sys\.rejects WHERE job = ${NAME}`,
  ].join("|"),
  "g",
);
const SHARD_COLUMNS = [
  ["Source", (shard) => inert(shard.source)],
  ["Shard", (shard) => [inert(shard.shard), shard.idle && [" ", badge("idle")]]],
  ["Backlog", (shard) => `${count(shard.backlog)} ${shard.unit}`, "number"],
  ["Watermark (UTC)", (shard) => moment(shard.watermark_ms), "number"],
];

const WORKER_COLUMNS = [
  ["Worker", (worker) => [String(worker.number), " ", html("small", {}, inert(worker.place))]],
  ["Shards", (worker) => inert(worker.shards.map(([topic, shard]) => `${topic} ${shard}`).join(", ") || "none")],
  ["Lag", (worker) => count(worker.lag), "number"],
  ["Messages read", (worker) => count(worker.messages_read), "number"],
  ["Rows by key", (worker) => count(worker.rows_received), "number"],
  ["Key groups", (worker) => count(worker.key_groups), "number"],
  ["State", (worker) => size(worker.state_bytes), "number"],
];

export function jobPage(signal, name) {
  const route = path`/jobs/${name}`;
  const [faults, showFault] = faultBox();
  const [refusals, showRefusal] = faultBox();
  const [head, body] = [html("div", {}, heading(name)), html("div", { class: "stack" })];
  const rates = new Rates();
  const seen = { job: null, diagnosis: null, diagnosisFault: null, lags: [], isCurrent: true, refusal: null, mayWrite: false };

  const draw = () => {
    showRefusal(seen.refusal);
    if (!seen.job) return [update(head, heading(name)), update(body)];
    update(head, heading(name, badge(seen.isCurrent ? seen.job.status : "unknown"), seen.mayWrite && actions(seen.job, act)));
    update(body, figures(seen), workers(seen.job), html("div", { class: "columns" }, drawing(seen), html("div", { class: "stack" }, details(seen))));
  };
  let [asked, shown] = [0, 0];
  const refresh = async () => {
    const turn = ++asked;
    const [job, isWriter] = await Promise.all([get(route), mayWrite()]);
    if (turn < shown) return; // A slow poll must not undo what Stop or Resume has shown since.
    shown = turn;
    if (seen.refusal?.kind === "unavailable" || job.status !== seen.job?.status) seen.refusal = null;
    Object.assign(seen, { job, isCurrent: true, mayWrite: isWriter });
    seen.read = rates.record("read", job.messages_read);
    seen.written = rates.record("written", job.rows_written);
    seen.flows = job.nodes.map((node) => rates.record(node.id, node.rows_out).at(-1));
    seen.lags = [...seen.lags.slice(-59), job.lag];
    draw();
  };
  const diagnose = async () => {
    seen.diagnosis = await get(`${route}/diagnosis`, {}, 60_000);
  };
  const act = async (method, action) => {
    try {
      await send(method, route + action);
      seen.refusal = null;
      if (method === "DELETE") location.hash = "#/jobs";
      else await diagnose().finally(refresh);
    } catch (fault) {
      seen.refusal = fault;
      draw();
    }
  };

  poll(signal, 1000, refresh, (fault) => {
    showFault(fault);
    if (!fault) return;
    Object.assign(seen, { isCurrent: false }, fault.kind === "not-found" && { job: null, refusal: null });
    draw();
  });
  poll(signal, DIAGNOSIS_INTERVAL_MS, diagnose, (fault) => {
    seen.diagnosisFault = fault;
    draw();
  });
  return html("div", { class: "stack" }, html("div", {}, back("jobs", "Jobs"), head), faults, refusals, body);
}

function actions(job, act) {
  const [action, text] = ["running", "retrying"].includes(job.status) ? ["/stop", "Stop"] : ["/resume", "Resume"];
  const remove = async () => {
    const consequence = "Its state and its place in its input are forgotten. What it wrote stays.";
    if (await confirmed(`Remove the job ${job.name}?`, consequence, "Remove job")) act("DELETE", "");
  };
  return html("div", { class: "actions" }, button(text, () => act("POST", action)), button("Remove", remove));
}

function figures({ job, read, written, lags }) {
  return html(
    "div",
    { class: "figures" },
    figure("In", rate(read.at(-1)), html("small", {}, counted(job.messages_read, "message")), sparkline(read)),
    figure("Out", rate(written.at(-1)), html("small", {}, counted(job.rows_written, "row")), sparkline(written)),
    figure("Lag", count(job.lag), html("small", {}, "messages waiting"), sparkline(lags)),
    figure("Rejected", count(job.rejected), html("small", {}, link("rejects", job.name, "See its rejects"))),
    figure("State", size(job.state_bytes), html("small", {}, counted(job.nodes.reduce((sum, node) => sum + node.state_rows, 0), "row"))),
  );
}

function workers(job) {
  const title = job.skew == null ? "Workers" : `Workers, with a skew of ${job.skew.toFixed(2)}`;
  return job.workers.length > 0 && card(title, table("Workers", WORKER_COLUMNS, job.workers));
}

/** A job that is not running has no live counters, but its diagnosis has those of its whole life. */
function drawing({ job, diagnosis, flows }) {
  const nodes = job.status !== "running" && diagnosis?.nodes.length ? diagnosis.nodes : job.nodes;
  const flagged = new Set(diagnosis?.findings.map((finding) => finding.node));
  return card("Topology", nodes.length ? topology(nodes, flows, flagged) : empty("No topology", "The job has no plan to draw."));
}

function details({ job, diagnosis, diagnosisFault, mayWrite }) {
  const shards = job.sources.flatMap(({ name, unit, shards }) => shards.map((shard) => ({ ...shard, source: name, unit })));
  return [
    card("Diagnosis", html("div", { class: "findings" }, findings(job, diagnosis, diagnosisFault, mayWrite))),
    card("SQL", html("pre", {}, coloured(inert(job.sql)))),
    shards.length > 0 && card("Input", table("Input", SHARD_COLUMNS, shards)),
  ];
}

/** The job's statement under its own name and settings, which the editor's session then forgets again. */
function scriptOf(job, change) {
  const settings = Object.entries({ ...job.settings, "pipeline.name": job.name }).filter(([key]) => key !== "pipeline.on-change");
  const sets = settings.map(([key, value]) => `SET ${sqlText(key)} = ${sqlText(value)}`);
  const resets = ["pipeline.on-change", ...settings.map(([key]) => key)].map((key) => `RESET ${sqlText(key)}`);
  return [change, ...sets, job.sql, resets.join("; ")].join(";\n");
}

function adviceButton(statement, job) {
  const sql = statement.startsWith("SET") ? scriptOf(job, statement) : statement;
  const [title] = statement.match(/^[A-Z]+( (?!FOR)[A-Z]+)*/);
  return button(`Open ${title === "SET" ? "the job's SQL" : title} in the editor`, () => openInEditor(`${sql};`), { class: "quiet" });
}

function findings(job, diagnosis, fault, mayWrite) {
  if (fault) return [job.error && notice("bad", job.error), notice("bad", fault.message)];
  if (!diagnosis) return notice("", "Looking at the job…");
  if (!diagnosis.findings.length) return notice("good", "Nothing looks wrong.");
  return diagnosis.findings.map(({ node, problem, advice }) =>
    html(
      "div",
      { class: "finding" },
      html("p", {}, node != null && html("span", { class: "node-id" }, node), inert(problem)),
      html("p", {}, html("strong", {}, "What to do: "), inert(advice)),
      html("div", {}, [...new Set(advice.match(STATEMENT))].filter((sql) => mayWrite || sql.startsWith("SELECT")).map((sql) => adviceButton(sql, job))),
    ),
  );
}
