// One topic: a search of its messages, and the groups that read it.

import { get, path, poll } from "../api.js";
import { html, update } from "../dom.js";
import { back, card, cellText, empty, faultBox, field, heading, notice, table } from "../parts/blocks.js";
import { count, counted, moment, size } from "../words.js";
import { retention } from "./topics.js";

const LIMIT = 100;
const FIELDS = [
  ["key", "Key", ""],
  ["tag", "Tag", "a || b"],
  ["id", "Message ID", ""],
  ["since", "From (UTC)", "2025-01-31 14:00"],
  ["until", "Before (UTC)", "2025-01-31 15:00"],
];
const GROUP_COLUMNS = [
  ["Job or group", (group) => cellText(group.group), "wide"],
  ["Shard", (group) => group.shard, "number"],
  ["Offset", (group) => count(group.offset), "number"],
  ["Lag", (group) => count(group.lag), "number"],
];

export function topicPage(signal, name) {
  const route = path`/topics/${name}`;
  const [faults, showFault] = faultBox();
  const [facts, readers] = [html("small"), html("div")];
  const refresh = async () => {
    const [topic, groups] = await Promise.all([get(route), get("/groups")]);
    const reading = groups.filter((group) => group.topic === name);
    const amounts = [counted(topic.messages, "message"), size(topic.bytes), counted(topic.shards, "shard")];
    update(facts, [...amounts, topic.storage_type, `keeps ${retention(topic)}`].join(" · "));
    update(readers, reading.length > 0 && card("Readers", table("Readers", GROUP_COLUMNS, reading)));
  };
  poll(signal, 2000, refresh, showFault);
  const head = html("div", {}, back("topics", "Topics"), heading(name, facts));
  return html("div", { class: "stack" }, head, faults, searchCard(route), readers);
}

function searchCard(route) {
  const [found, status] = [html("div"), html("small", { role: "status" })];
  const [page, saved] = location.hash.split("?");
  const given = new URLSearchParams(saved);
  const inputs = FIELDS.map(([name, label, placeholder]) => field(label, html("input", { name, placeholder, value: given.get(name) })));
  const form = html("form", { class: "fields", role: "search" }, inputs, html("button", { class: "primary" }, "Search"));
  let latest = null;
  const search = async () => {
    const query = (latest = Object.fromEntries(new FormData(form)));
    const filled = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
    history.replaceState(null, "", filled.size ? `${page}?${filled}` : page);
    const reply = unclearTime(query) ?? (await get(`${route}/search`, { ...query, limit: LIMIT }, 60_000).catch((fault) => fault));
    if (query !== latest) return;
    const failed = reply instanceof Error;
    update(status, !failed && (reply.length === LIMIT ? `the newest ${LIMIT}` : `${reply.length} found`));
    found.replaceChildren(failed ? notice("bad", reply.message) : messageList(reply, Object.values(query).some(Boolean)));
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    search();
  };
  search();
  return card(["Messages", status], form, found);
}

/** The server would read a year, or a date with no dashes, as the first moments of 1970. */
function unclearTime({ since, until }) {
  const digits = [since, until].find((time) => /^\s*\d{1,11}\s*$/.test(time));
  return digits && new Error(`${digits} is no whole time. Write it as 2025-01-31, 2025-01-31 14:00, or in epoch milliseconds.`);
}

function messageList(messages, isFiltered) {
  if (!messages.length && isFiltered) return empty("No message matches", "Keys, tags and IDs must match exactly.");
  if (!messages.length) return empty("No messages", "Nothing has been written to this topic, or all of it has expired.");
  const optional = [["Key", "key"], ["Tag", "tag"], ["Headers", "headers"]]
    .filter(([, name]) => messages.some((message) => message[name] !== null))
    .map(([title, name]) => [title, (message) => cellText(message[name]), "code"]);
  const columns = [
    ["Time (UTC)", (message) => moment(message.time_ms), "code"],
    ["ID", (message) => message.id, "code"],
    ...optional,
    ["Value", (message) => cellText(message.value), "code wide"],
  ];
  return table("Messages", columns, messages);
}
