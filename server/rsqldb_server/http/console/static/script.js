// Runs a script on the server, and gives its events.

import { Fault, path, send, unreachable } from "./api.js";
import { marked } from "./words.js";

/**
 * The events of a script, until its end or until the signal fires; the server then skips the remaining statements.
 * They come in short replies, each going on from the last, so that many tabs can share a browser's few connections.
 */
export async function* events(sql, query, signal) {
  let [route, after] = [null, 0];
  let closing = null;
  const close = () => (closing ??= route && send("DELETE", route, { keepalive: true, timeoutMs: 5000 }).catch(() => {}));
  // Once the server knows of the stop, or has had its time, nothing more is read.
  const stopped = new AbortController();
  const stop = () => close()?.then(() => stopped.abort());
  signal.addEventListener("abort", stop);
  addEventListener("pagehide", close);
  try {
    const given = { repeatable: false, interactive: true, ...query };
    let reply = await send("POST", "/streams", { body: sql, query: given, signal: stopped.signal });
    for (;;) {
      for await (const line of linesOf(reply)) {
        const event = parsed(line);
        after = event.id;
        if (event.event === "start") route = path`/streams/${event.stream}`;
        signal.throwIfAborted();
        if (event.event === "error") throw new Fault(event.error);
        if (event.event === "done") return;
        yield event;
      }
      signal.throwIfAborted();
      if (!route) throw unreachable();
      reply = await send("GET", route, { query: { after }, signal: stopped.signal });
    }
  } finally {
    removeEventListener("pagehide", close);
    await close();
  }
}

async function* linesOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield* lines;
  }
}

/** Numbers in rows stay raw JSON, as a double would lose digits. */
function parsed(line) {
  const [, id, rows] = line.match(/^\{"event":"rows","id":(\d+),"rows":(.*)\}$/s) ?? [];
  if (!rows) return JSON.parse(line);
  const keepDigits = (key, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value);
  return { event: "rows", id: Number(id), rows: JSON.parse(marked(rows), keepDigits) };
}
