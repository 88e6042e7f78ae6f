// The latest rejects, of all jobs or of one.

import { get } from "../api.js";
import { html, update } from "../dom.js";
import { cellText, empty, faultBox, heading, link, table } from "../parts/blocks.js";
import { moment } from "../words.js";

const LIMIT = 200;
const COLUMNS = [
  ["Time", (reject) => moment(reject.time_ms)],
  ["Job", (reject) => reject.job && link("jobs", reject.job)],
  ["Reason", (reject) => cellText(reject.reason), "half"],
  ["Source", (reject) => cellText(reject.source)],
  ["Shard", (reject) => cellText(reject.shard), "number"],
  ["Offset", (reject) => reject.offset, "number"],
  ["Message", (reject) => cellText(reject.message), "code half"],
];

export function rejectsPage(signal, job) {
  const [faults, showFault] = faultBox();
  const list = html("div", { class: "card" });
  const onchange = () => (location.hash = `#/rejects/${encodeURIComponent(choice.value)}`);
  const choice = html("select", { "aria-label": "Job", onchange });
  const none = () => empty("No rejects", "A message that cannot be read, a row that fails and a late row would be listed here, with the reason.");
  const refresh = async () => {
    const [rejects, jobs] = await Promise.all([get("/rejects", { job, limit: LIMIT }), get("/jobs")]);
    const names = [...new Set(["", job, ...jobs.map((each) => each.name)])];
    update(choice, names.map((value) => html("option", { value, selected: value === job }, value || "All jobs")));
    update(list, rejects.length ? table("Rejects", COLUMNS, rejects) : none());
    showFault(null);
  };
  const onclick = () => refresh().catch(showFault);
  onclick();
  const remark = html("small", {}, `The newest ${LIMIT}. `, html("code", {}, "SELECT * FROM sys.rejects"), " reaches all.");
  const actions = html("div", { class: "actions" }, choice, html("button", { onclick }, "Refresh"));
  return html("div", { class: "stack" }, heading("Rejects", remark, actions), faults, list);
}
