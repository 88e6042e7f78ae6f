// The small pieces that pages share.

import { html, update } from "../dom.js";
import { inert, JSON_STRING } from "../words.js";

const LONG_TEXT_CHARACTERS = 200;
const TONES = { running: "good", failed: "bad", paused: "bad", retrying: "warn" };

export const link = (page, name, text = name) => html("a", { href: `#/${page}/${encodeURIComponent(name)}` }, text);

export const badge = (status) => html("span", { class: `badge ${TONES[status] ?? ""}` }, status);

export const heading = (title, ...rest) => html("div", { class: "heading" }, html("h1", {}, title), rest);

export const back = (page, text) => html("a", { class: "back", href: `#/${page}` }, `← ${text}`);

export const card = (title, ...body) => html("section", { class: "card" }, html("h2", {}, title), body);

export const empty = (title, ...advice) => html("div", { class: "empty" }, html("h3", {}, title), html("p", {}, advice));

export const notice = (tone, text) => html("div", { class: `notice ${tone}` }, inert(text));

export const field = (label, control) => html("label", {}, label, control);

export const figure = (label, value, ...more) =>
  html("div", { class: "card figure" }, html("span", {}, label), html("strong", {}, value), more);

/** An element for faults, and a function that shows one in it or, given null, clears it. */
export function faultBox() {
  const box = html("div", { role: "alert" });
  return [box, (fault) => update(box, fault && notice("bad", fault.message))];
}

/** A button that ignores the second click of a double-click. */
export const button = (text, action, attributes = {}) =>
  html("button", { ...attributes, onclick: (event) => event.detail > 1 || action() }, text);

/** Each string of JSON is laid out by itself, or right-to-left ones would swap places. */
const isolated = (text) =>
  /^[[{]/.test(text) ? text.split(JSON_STRING).map((part, at) => (at % 3 === 1 ? html("bdi", { dir: "ltr" }, inert(part)) : inert(part))) : inert(text);

/** Users' text in a cell. A long one is folded. */
export function cellText(text) {
  if (text == null) return html("span", { class: "null" }, "NULL");
  if (text.length <= LONG_TEXT_CHARACTERS) return isolated(text);
  return html("details", {}, html("summary", {}, isolated(text.slice(0, LONG_TEXT_CHARACTERS / 2)), "…"), isolated(text));
}

/** A column is its title, a function from a row to its cell, and the cells' classes. */
export function table(label, columns, rows) {
  const titles = columns.map(([title, , kind]) => html("th", { scope: "col", class: kind }, title));
  const line = (row) => html("tr", {}, columns.map(([, cell, kind]) => html("td", { class: kind }, cell(row))));
  return html(
    "div",
    { class: "scroll", tabindex: 0, role: "region", "aria-label": label },
    html("table", {}, html("thead", {}, html("tr", {}, titles)), html("tbody", {}, rows.map(line))),
  );
}

export function confirmed(question, consequence, action) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("p").textContent = consequence;
  dialog.querySelector(".danger").textContent = action;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
