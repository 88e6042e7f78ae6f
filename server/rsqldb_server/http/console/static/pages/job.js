// One job: its rates, topology and diagnosis.

import { get, path, poll, send } from "../api.js";
import { html, update } from "../dom.js";
import { back, badge, card, confirmed, empty, faultBox, figure, heading, link, notice, table } from "../parts/blocks.js";
import { coloured } from "../parts/editor.js";
import { Rates, sparkline } from "../parts/rates.js";
import { topology } from "../parts/topology.js";
import { count, counted, inert, moment, rate, size } from "../words.js";

const DIAGNOSIS_INTERVAL_MS = 5000; // It reads a sample of the job's input.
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
  const seen = { job: null, diagnosis: null, diagnosisFault: null, lags: [] };

  const draw = () => {
    if (!seen.job) return;
    update(head, heading(name, badge(seen.job.status), actions(seen.job, act)));
    update(body, figures(seen), workers(seen.job), html("div", { class: "columns" }, drawing(seen), html("div", { class: "stack" }, details(seen))));
  };
  let [asked, shown] = [0, 0];
  const refresh = async () => {
    const turn = ++asked;
    const job = await get(route);
    if (turn < shown) return; // A slow poll must not undo what Stop or Resume has shown since.
    shown = turn;
    seen.job = job;
    seen.read = rates.record("read", job.messages_read);
    seen.written = rates.record("written", job.rows_written);
    seen.flows = job.nodes.map((node) => rates.record(node.id, node.rows_out).at(-1));
    seen.lags = [...seen.lags.slice(-59), job.lag];
    draw();
  };
  const diagnose = async () => {
    seen.diagnosis = await get(`${route}/diagnosis`);
  };
  const act = async (method, action) => {
    try {
      await send(method, route + action);
      showRefusal(null);
      if (method === "DELETE") location.hash = "#/jobs";
      else await diagnose().finally(refresh);
    } catch (fault) {
      showRefusal(fault);
    }
  };

  poll(signal, 1000, refresh, showFault);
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
  const toggle = html("button", { onclick: () => act("POST", action) }, text);
  return html("div", { class: "actions" }, toggle, html("button", { onclick: remove }, "Remove"));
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

function details({ job, diagnosis, diagnosisFault }) {
  const shards = job.sources.flatMap(({ name, unit, shards }) => shards.map((shard) => ({ ...shard, source: name, unit })));
  return [
    card("Diagnosis", html("div", { class: "findings" }, findings(job, diagnosis, diagnosisFault))),
    card("SQL", html("pre", {}, coloured(inert(job.sql)))),
    shards.length > 0 && card("Input", table("Input", SHARD_COLUMNS, shards)),
  ];
}

function findings(job, diagnosis, fault) {
  if (fault) return [job.error && notice("bad", job.error), notice("bad", fault.message)];
  if (!diagnosis) return notice("", "Looking at the job…");
  if (!diagnosis.findings.length) return notice("good", "Nothing looks wrong.");
  return diagnosis.findings.map(({ node, problem, advice }) =>
    html(
      "div",
      { class: "finding" },
      html("p", {}, node != null && html("span", { class: "node-id" }, node), inert(problem)),
      html("p", {}, html("strong", {}, "What to do: "), inert(advice)),
    ),
  );
}
