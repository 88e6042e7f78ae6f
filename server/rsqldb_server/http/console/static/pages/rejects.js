// The latest rejects, of all jobs or of one.

import { get, mayWrite, send } from "../api.js";
import { html, update } from "../dom.js";
import { button, cellText, confirmed, empty, faultBox, heading, link, notice, table } from "../parts/blocks.js";
import { moment } from "../words.js";

const LIMIT = 200;
const COLUMNS = [
  ["Time", (reject) => moment(reject.time_ms)],
  ["Job", (reject) => reject.job && link("jobs", reject.job), "name"],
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
  const outcome = html("div", { class: "stack", role: "status" });
  const replay = async () => {
    if (!(await confirmed(`Replay the rejects of ${job}?`, "The job reads their messages again, as it is defined now.", "Replay"))) return;
    const query = { var: `job=${job}`, wait: true, file: "console" };
    const reply = await (await send("POST", "/scripts", { body: "REPLAY REJECTS FOR JOB '${job}'", query })).json();
    update(outcome, reply.notes.map((text) => notice("good", text)), reply.warnings.map((text) => notice("warn", text)));
    await refresh();
  };
  const replayButton = button("Replay rejects", () => replay().catch(showFault), { hidden: true });
  mayWrite().then((may) => (replayButton.hidden = !(may && job)));
  const actions = html("div", { class: "actions" }, choice, replayButton, html("button", { onclick }, "Refresh"));
  return html("div", { class: "stack" }, heading("Rejects", remark, actions), faults, outcome, list);
}
