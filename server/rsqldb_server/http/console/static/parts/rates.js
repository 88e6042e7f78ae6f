// Rates of counters that are polled.

import { svg } from "../dom.js";

const KEPT_SAMPLES = 60;

export class Rates {
  #counters = new Map();

  /** Takes a counter's value now, and gives its latest rates per second. It may have started again at 0. */
  record(name, value) {
    const nowMs = performance.now();
    const last = this.#counters.get(name);
    const rates = last ? [...last.rates, (Math.max(value - last.value, 0) * 1000) / (nowMs - last.atMs)] : [];
    this.#counters.set(name, { value, atMs: nowMs, rates: rates.slice(-KEPT_SAMPLES) });
    return rates;
  }

  /** Takes a job as it is now, and gives it with its latest rates. */
  ofJob(job) {
    return {
      ...job,
      readRate: this.record(`in ${job.name}`, job.messages_read).at(-1),
      writeRate: this.record(`out ${job.name}`, job.rows_written).at(-1),
    };
  }
}

export function sparkline(values) {
  const top = Math.max(...values, 1);
  const points = values.map((value, at) => `${(at * 100) / Math.max(values.length - 1, 1)},${22 - (20 * value) / top}`);
  return svg(
    "svg",
    { class: "sparkline", viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": "true" },
    values.length > 1 && svg("polygon", { points: `0,24 ${points.join(" ")} 100,24` }),
    svg("polyline", { points: points.join(" ") }),
  );
}
