// The list of jobs.

import { get, poll } from "../api.js";
import { html, update } from "../dom.js";
import { badge, empty, faultBox, heading, link, table } from "../parts/blocks.js";
import { Rates } from "../parts/rates.js";
import { count, inert, rate, size } from "../words.js";

const COLUMNS = [
  ["Job", (job) => [link("jobs", job.name), job.error && html("small", { class: "cause" }, inert(job.error))], "name"],
  ["Status", (job) => badge(job.status)],
  ["Reads → writes", (job) => inert(`${job.reads.join(", ")} → ${job.writes.join(", ")}`), "name"],
  ["In", (job) => rate(job.readRate), "number"],
  ["Out", (job) => rate(job.writeRate), "number"],
  ["Lag", (job) => count(job.lag), "number"],
  ["Written", (job) => count(job.rows_written), "number"],
  ["Rejected", (job) => (job.rejected ? link("rejects", job.name, count(job.rejected)) : "0"), "number"],
  ["State", (job) => size(job.state_bytes), "number"],
];

export function jobsPage(signal) {
  const [faults, showFault] = faultBox();
  const list = html("div", { class: "card" });
  const rates = new Rates();
  const none = () => empty("No jobs yet", "Run an INSERT … SELECT in the ", link("query", "", "editor"), " to start one.");
  let jobs = null;
  const refresh = async () => {
    jobs = (await get("/jobs")).map((job) => rates.ofJob(job));
  };
  poll(signal, 1000, refresh, (fault) => {
    showFault(fault);
    const shown = fault ? jobs?.map((job) => ({ ...job, status: "unknown" })) : jobs;
    if (shown) update(list, shown.length ? table("Jobs", COLUMNS, shown) : none());
  });
  return html("div", { class: "stack" }, heading("Jobs"), faults, list);
}
