// Saves a result's rows as a file.

import { html } from "../dom.js";
import { spelt, valueIn } from "../words.js";

/** Text that a spreadsheet would take for a formula gets an apostrophe before it. */
function csvCell(value) {
  if (value === null) return "";
  if (JSON.isRawJSON(value) || typeof value === "boolean") return spelt(value);
  return `"${spelt(value).replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
}

const FORMATS = {
  csv: (names, rows) => ["\ufeff", ...[names, ...rows].map((values) => `${values.map(csvCell).join(",")}\r\n`)],
  jsonl: (names, rows) => rows.map((values) => `${spelt(Object.fromEntries(names.map((name, at) => [`#${name}`, values[at]])))}\n`),
};

export function download(format, columns, rows) {
  const names = columns.map((column) => column.name);
  const lines = FORMATS[format](names, rows.map((row) => names.map((name) => valueIn(row, name))));
  const href = URL.createObjectURL(new Blob(lines));
  html("a", { href, download: `result.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
