// Suggests keywords and names for the word that is being typed. Tab takes one; the arrow keys with Alt choose.

import { html, update } from "../dom.js";
import { inert, sqlName } from "../words.js";

const MOST_SUGGESTIONS = 8;

export class Completion {
  element = html("div", { class: "suggestions", role: "listbox", "aria-label": "Suggestions" });
  #words = [];
  #chosen = 0;

  /** `wordsFor` takes the whole text, and gives all that might be meant. */
  constructor(area, wordsFor) {
    this.area = area;
    this.wordsFor = wordsFor;
    area.addEventListener("input", () => this.#suggest());
    area.addEventListener("keydown", (event) => this.#onKey(event));
    for (const kind of ["blur", "click"]) area.addEventListener(kind, () => this.#show([]));
    this.element.onmousedown = (event) => event.preventDefault(); // The text keeps the focus.
  }

  get #typed() {
    return this.area.value.slice(Math.max(this.area.selectionStart - 200, 0), this.area.selectionStart).match(/[\p{L}_][\p{L}\d_]*$/u)?.[0] ?? "";
  }

  async #suggest() {
    const { value } = this.area;
    const typed = this.#typed.toLowerCase();
    this.#show([]);
    if (typed.length < 2) return;
    const words = [...new Set(await this.wordsFor(value))];
    if (value !== this.area.value) return;
    this.#show(words.filter((word) => word.toLowerCase().startsWith(typed) && word.length > typed.length).slice(0, MOST_SUGGESTIONS));
  }

  #show(words, chosen = 0) {
    [this.#words, this.#chosen] = [words, chosen];
    const option = (word, at) => html("span", { role: "option", "aria-selected": String(at === chosen), onclick: () => this.#take(word) }, inert(word));
    update(this.element, words.map(option));
  }

  #onKey(event) {
    const { length } = this.#words;
    if (!length || ["Alt", "Shift"].includes(event.key)) return;
    if (event.key === "Tab" && !event.shiftKey) this.#take(this.#words[this.#chosen]);
    else if (event.altKey && /^Arrow(Up|Down)$/.test(event.key)) this.#show(this.#words, (this.#chosen + (event.key === "ArrowUp" ? length - 1 : 1)) % length);
    else return this.#show([]);
    event.preventDefault();
  }

  #take(word) {
    const end = this.area.selectionStart;
    this.area.setRangeText(/^[\p{L}_][\p{L}\d_]*$/u.test(word) ? word : sqlName(word), end - this.#typed.length, end, "end");
    this.area.oninput();
    this.#show([]);
  }
}
