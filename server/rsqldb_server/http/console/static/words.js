// Values as people read them.

export const count = (number) => number.toLocaleString("en");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const roughly = (number) => compact.format(number);

export const rate = (perSecond) => (perSecond == null ? "–" : `${roughly(perSecond)}/s`);

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(ms) {
  const units = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"], [1000, "s"]];
  const [length, unit] = units.find(([length]) => ms >= length) ?? [1, "ms"];
  return `${+(ms / length).toFixed(1)} ${unit}`;
}

/** In UTC. */
export function moment(ms) {
  if (ms == null) return "–";
  return new Date(ms).toJSON()?.replace("T", " ").replace("Z", "") ?? String(ms);
}

/** A value of a row, with every digit, and its keys in their order. */
export const spelt = (value) => (typeof value === "string" ? value : unmarked(JSON.stringify(value)));

export const JSON_STRING = /("[^"\\]*(?:\\.[^"\\]*)*")(:?)/g;

/** JavaScript would sort keys that are numbers, so each key of a row gets a mark before it. */
export const marked = (json) => json.replace(JSON_STRING, (all, text, colon) => (colon ? `"#${text.slice(1)}:` : all));

const unmarked = (json) => json.replace(JSON_STRING, (all, text, colon) => (colon ? `"${text.slice(2)}:` : all));

export const valueIn = (row, name) => row[`#${name}`];

export const sqlText = (text) => `'${text.replaceAll("'", "''")}'`;

/** Shows as escapes what would be invisible, or would turn the text around. */
export const inert = (text) =>
  text.replace(
    /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (control) => `\\u${control.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

export const sqlName = (name) => `\`${name.replaceAll("`", "``")}\``;

export const isNumeric = (type) => /^(TINYINT|SMALLINT|INT|BIGINT|FLOAT|DOUBLE|DECIMAL)\b/.test(type);

export const isTime = (type) => /^(TIMESTAMP|DATE)/.test(type);
