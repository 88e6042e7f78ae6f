// The list of topics.

import { get, poll } from "../api.js";
import { html, update } from "../dom.js";
import { empty, faultBox, heading, link, table } from "../parts/blocks.js";
import { Rates } from "../parts/rates.js";
import { count, duration, rate, size } from "../words.js";

const COLUMNS = [
  ["Topic", (topic) => link("topics", topic.topic), "wide"],
  ["Storage", (topic) => topic.storage_type],
  ["Keeps", retention],
  ["Shards", (topic) => count(topic.shards), "number"],
  ["Messages", (topic) => count(topic.messages), "number"],
  ["Growth", (topic) => rate(topic.growth), "number"],
  ["Size", (topic) => size(topic.bytes), "number"],
];

export function retention({ retention_ms: ms, retention_bytes: bytes, compact }) {
  const limits = [ms != null && duration(ms), bytes != null && `${size(bytes)} a shard`, compact && "latest by key"];
  return limits.filter(Boolean).join(", ") || "everything";
}

export function topicsPage(signal) {
  const [faults, showFault] = faultBox();
  const list = html("div", { class: "card" });
  const rates = new Rates();
  const withGrowth = (topic) => ({ ...topic, growth: rates.record(topic.topic, topic.messages).at(-1) });
  const none = () => empty("No topics yet", "The first write creates one: INSERT INTO a table, or ", html("code", {}, "rsqldb produce"), ".");
  const refresh = async () => {
    const topics = await get("/topics");
    update(list, topics.length ? table("Topics", COLUMNS, topics.map(withGrowth)) : none());
  };
  poll(signal, 2000, refresh, showFault);
  return html("div", { class: "stack" }, heading("Topics"), faults, list);
}
