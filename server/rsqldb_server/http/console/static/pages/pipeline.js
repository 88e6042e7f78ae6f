// The whole database as one graph: its tables, and the jobs between them.

import { get, poll } from "../api.js";
import { html, update } from "../dom.js";
import { badge, empty, faultBox, heading, link } from "../parts/blocks.js";
import { Rates } from "../parts/rates.js";
import { graph } from "../parts/topology.js";
import { count, inert } from "../words.js";

export function pipelinePage(signal) {
  const [faults, showFault] = faultBox();
  const drawing = html("div", { class: "card" });
  const rates = new Rates();
  let jobs = null;
  const refresh = async () => {
    jobs = (await get("/jobs")).map((job) => rates.ofJob(job));
  };
  poll(signal, 1000, refresh, (fault) => {
    showFault(fault);
    if (jobs) update(drawing, jobs.length ? draw(jobs, !fault) : empty("No pipeline yet", "Run an INSERT … SELECT in the ", link("query", "", "editor"), " to start one."));
  });
  return html("div", { class: "stack" }, heading("Pipeline", html("small", {}, "Rows flow from the top down.")), faults, drawing);
}

/** Each node comes after its inputs. The edge that would close a cycle is left out. */
function nodesOf(jobs) {
  const [nodes, ids, entered] = [[], new Map(), new Set()];
  const add = (key, node, inputs) => {
    if (entered.has(key)) return ids.get(key);
    entered.add(key);
    const known = inputs().filter((id) => id !== undefined);
    ids.set(key, nodes.length);
    return nodes.push({ ...node, id: nodes.length, inputs: known }) - 1;
  };
  const addJob = (job) => add(`job ${job.name}`, { job }, () => job.reads.map(addTable));
  const addTable = (table) => add(`table ${table}`, { table }, () => jobs.filter((job) => job.writes.includes(table)).map(addJob));
  jobs.flatMap((job) => job.writes).forEach(addTable);
  return nodes;
}

/** Why rows get no further than this job, if they do not. */
function stoppage(job) {
  if (!["running", "finished"].includes(job.status)) return `Rows stop here: it is ${job.status}.`;
  if (job.rejected_all_input) return "Rows stop here: it rejects all.";
  return job.messages_read > 0 && !job.rows_written && "Rows stop here: it has written none.";
}

function draw(jobs, isCurrent) {
  const nodes = nodesOf(jobs);
  const tableBox = ({ table, inputs }) => {
    const role = !inputs.length ? "source" : jobs.some((job) => job.reads.includes(table)) ? "stored result" : "sink";
    return html("div", { class: "node source", title: inert(table) }, html("strong", {}, inert(table)), html("small", {}, role));
  };
  const jobBox = ({ job }) => {
    const facts = [`${count(job.messages_read)} in`, `${count(job.rows_written)} out`, stoppage(job) && job.lag > 0 && `lag ${count(job.lag)}`, job.rejected > 0 && `${count(job.rejected)} rejected`];
    return html(
      "div",
      { class: `node ${stoppage(job) ? "flagged" : ""}`, title: inert(job.error ?? job.name) },
      html("span", {}, badge(isCurrent ? job.status : "unknown"), link("jobs", job.name)),
      html("span", {}, facts.filter(Boolean).join(" · ")),
      html("small", {}, stoppage(job) || `lag ${count(job.lag)}`),
    );
  };
  // A job's input is counted as a whole, so only a job with one input shows a rate on that edge.
  const rateOf = (from, to) => isCurrent && (nodes[from].job?.writeRate ?? (nodes[to].inputs.length === 1 && nodes[to].job?.readRate));
  return graph("Pipeline", nodes, (node) => (node.job ? jobBox(node) : tableBox(node)), rateOf);
}
