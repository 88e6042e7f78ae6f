// The server's routes, and the token that they may need.

const TOKEN = "rsqldb.token";

export class Fault extends Error {
  constructor(fault) {
    super(fault.message);
    Object.assign(this, fault);
  }
}

export const unreachable = () => new Fault({ kind: "unavailable", message: "The server does not answer. Is it still running?" });

/** A tag for paths, which encodes what is filled in. */
export const path = (parts, ...names) => String.raw(parts, ...names.map(encodeURIComponent));

export async function send(method, route, { query = {}, timeoutMs, ...options } = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const signal = timeoutMs && AbortSignal.timeout(timeoutMs);
    const reply = await fetch(`api/v1${route}?${given}`, { method, headers, signal, ...options }).catch(() => {
      throw unreachable();
    });
    if (reply.ok) return reply;
    if (reply.status !== 401) {
      const refusal = await reply.json().catch(() => ({}));
      throw new Fault(refusal.error ?? { message: `The server answered ${reply.status} ${reply.statusText}.` });
    }
    if (token === sessionStorage.getItem(TOKEN)) await askForToken(Boolean(token));
  }
}

export const get = async (route, query, timeoutMs = 10_000) => (await send("GET", route, { query, timeoutMs })).json();

let user = null;

/** Whether the server lets this user change anything. While that is not known, nothing is offered. */
export const mayWrite = () =>
  (user ??= get("/user")).then(
    (known) => known.may_write,
    () => Boolean((user = null)),
  );

let asking = null;

function askForToken(refused) {
  const dialog = document.getElementById("sign-in");
  asking ??= new Promise((resolve) => {
    const field = dialog.querySelector("input");
    dialog.querySelector("[role=alert]").hidden = !refused;
    dialog.oncancel = (event) => event.preventDefault();
    dialog.onclose = () => {
      sessionStorage.setItem(TOKEN, dialog.returnValue === "yes" ? field.value.trim() : "");
      field.value = dialog.returnValue = "";
      asking = null;
      offerSignOut();
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

export function offerSignOut() {
  const button = document.getElementById("sign-out");
  button.hidden = !sessionStorage.getItem(TOKEN);
  button.onclick = () => {
    sessionStorage.clear();
    location.reload();
  };
}

export async function rowsOf(sql, session) {
  return (await (await send("POST", "/query", { body: sql, query: { session } })).json()).rows;
}

/** Calls `refresh` now and then until the signal fires, but not while the tab is hidden. */
export async function poll(signal, intervalMs, refresh, onFault) {
  for (let first = true; !signal.aborted; first = false) {
    if (first || !document.hidden) await refresh().then(() => onFault(null), onFault);
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
