// A result's chart: lines over a time or a number, and bars for anything else.

import { html, svg, update } from "../dom.js";
import { inert, isNumeric, isTime, moment, roughly, spelt, valueIn } from "../words.js";
import { empty, field } from "./blocks.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [520, 250, 48, 36, 12, 28];
const [MOST_BARS, MOST_LINES, MOST_DOTS] = [20, 6, 60];
const [BAR_PITCH, BAR_LEFT, BAR_RIGHT, LABEL_CHARACTERS] = [26, 156, 80, 18];

let wasOpen = false;

export class Chart {
  #plot = html("div");

  constructor(columns, redraw) {
    const numbers = columns.filter(({ type }) => isNumeric(type));
    const labels = columns.filter(({ type }) => !isNumeric(type) && !isTime(type));
    const time = columns.find(({ type }) => isTime(type));
    this.chosen = { x: time ?? labels[0] ?? columns[0], y: numbers.at(-1), split: time ? labels[0] : numbers.length > 2 ? numbers[1] : undefined };
    this.columns = columns;
    const choice = (role, label, offered) => {
      const options = offered.map((each) => html("option", { selected: each === this.chosen[role] }, each?.name ?? "–"));
      const onchange = ({ target }) => {
        this.chosen[role] = offered[target.selectedIndex];
        redraw();
      };
      return field(label, html("select", { onchange }, options));
    };
    this.splitting = choice("split", "A line for each", [undefined, ...columns]);
    const choices = html("div", { class: "fields" }, choice("y", "Show", numbers), choice("x", "By", columns), this.splitting);
    this.element = html("div", { class: "chart", hidden: !(wasOpen && numbers.length) }, choices, this.#plot);
    const onclick = () => {
      this.toggle.ariaPressed = wasOpen = this.element.hidden;
      this.element.hidden = !wasOpen;
      redraw();
    };
    this.toggle = html("button", { "aria-pressed": String(wasOpen), hidden: !numbers.length, onclick }, "Chart");
  }

  draw(rows) {
    if (this.element.hidden) return;
    const { x, y, split } = this.chosen;
    const continuous = isTime(x.type) || isNumeric(x.type);
    const others = this.columns.filter((column) => column !== x && column !== y);
    const cell = (row, column) => inert(spelt(valueIn(row, column.name)));
    const points = rows
      .map((row) => ({
        label: cell(row, x),
        longer: (more) => [x, ...others.slice(0, more)].map((column) => cell(row, column)).join(", "),
        text: cell(row, y),
        line: split ? cell(row, split) : y.name,
        x: continuous ? position(valueIn(row, x.name), x.type) : 0,
        y: position(valueIn(row, y.name), y.type),
      }))
      .filter((point) => Number.isFinite(point.x) && Number.isFinite(point.y));
    const title = `${y.name} by ${x.name}`;
    this.splitting.hidden = !continuous;
    if (!points.length) update(this.#plot, empty("Nothing to draw", `No row has both ${x.name} and ${y.name}.`));
    else update(this.#plot, continuous ? lines(title, points, isTime(x.type)) : bars(title, points, others.length));
  }
}

function position(value, type) {
  if (value === null) return NaN;
  return isTime(type) ? Date.parse(value.replace(" ", "T").replace(/(T[\d:.]+)$/, "$1Z")) : Number(spelt(value));
}

const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];

const scale = ([low, high], from, to) => (value) => from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);

/** Round values that cover the extent. */
function ticks([low, high]) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(Math.ceil(high / step) - first, 1) + 1 }, (_, at) => (first + at) * step);
}

const canvas = (title, height, ...parts) =>
  svg("svg", { viewBox: `0 0 ${WIDTH} ${height}`, role: "img", "aria-label": title }, parts);

const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);

const tip = (point) => svg("title", {}, `${point.label}: ${point.text}`);

const areDistinct = (labels) => new Set(labels).size === labels.length;

/** The first way of labelling that tells all apart, or else the last. */
const firstDistinct = (ways) => ways.find(areDistinct) ?? ways.at(-1);

/** Long labels keep their start, their end, or the place where they begin to differ. Failing that they are numbered. */
function shortened(labels) {
  const part = (label, from) => {
    const start = Math.max(0, Math.min(from, label.length - LABEL_CHARACTERS));
    return `${start ? "…" : ""}${label.slice(start, start + LABEL_CHARACTERS)}${start + LABEL_CHARACTERS < label.length ? "…" : ""}`;
  };
  const shared = (label, at) => Math.max(0, ...labels.map((other, place) => (place === at ? 0 : [...label].findIndex((letter, i) => letter !== other[i]))));
  return firstDistinct([
    labels.map((label) => part(label, 0)),
    labels.map((label) => part(label, Infinity)),
    labels.map((label, at) => part(label, shared(label, at) - 4)),
    labels.map((label, at) => `${at + 1}. ${part(label, 0)}`),
  ]);
}

function bars(title, all, otherColumns) {
  const largest = all.toSorted((a, b) => b.y - a.y).slice(0, MOST_BARS);
  const labels = firstDistinct(Array.from({ length: otherColumns + 1 }, (_, more) => largest.map((point) => point.longer(more))));
  const [points, short] = [largest.map((point, at) => ({ ...point, label: labels[at] })), shortened(labels)];
  const x = scale(extent([0, ...points.map((point) => point.y)]), BAR_LEFT, WIDTH - BAR_RIGHT);
  const bar = (point, at) => {
    const [from, to] = extent([x(0), x(point.y)]);
    return svg(
      "g",
      { class: "series-0", transform: `translate(0 ${at * BAR_PITCH})` },
      tip(point),
      text(BAR_LEFT - 10, 18, "end", short[at]),
      svg("rect", { x: from, y: 4, width: Math.max(to - from, 1), height: BAR_PITCH - 8, rx: 3 }),
      text(to + 8, 18, "start", point.text.length > 12 ? `≈ ${roughly(point.y)}` : point.text),
    );
  };
  const cut = all.length > MOST_BARS && html("small", {}, `The ${MOST_BARS} largest values are drawn.`);
  return [canvas(title, points.length * BAR_PITCH, points.map(bar)), cut];
}

function lines(title, all, overTime) {
  const groups = [...Map.groupBy(all.toSorted((a, b) => a.x - b.x), (point) => point.line)];
  const drawn = groups.sort(([a], [b]) => a.localeCompare(b)).slice(0, MOST_LINES);
  const points = drawn.flatMap(([, line]) => line);
  const [first, last] = extent(points.map((point) => point.x));
  const levels = ticks(extent([0, ...points.map((point) => point.y)]));
  const x = scale([first, last], LEFT, WIDTH - RIGHT);
  const y = scale(extent(levels), HEIGHT - BOTTOM, TOP);
  const level = (value) => [
    svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
    text(LEFT - 8, y(value) + 4, "end", roughly(value)),
  ];
  const rounded = points.every((point) => Number.isInteger(point.x)) ? Math.round : (value) => value;
  const marks = [...new Set([0, 1, 2, 3, 4].map((at) => rounded(first + ((last - first) * at) / 4)))];
  const part = last - first > 3 * 86_400_000 ? [0, 10] : last - first > 43_200_000 ? [5, 16] : [11, 19];
  const spellings = overTime
    ? [part, [5, 16], [11, 23]].map((range) => (value) => moment(value).slice(...range))
    : [(value) => String(Number.isInteger(value) ? value : +value.toPrecision(6)), (value) => String(+value.toPrecision(12)), String];
  const places = firstDistinct(spellings.map((spell) => marks.map((value) => spell(value))));
  const dot = (point) => svg("circle", { cx: x(point.x), cy: y(point.y), r: 3 }, tip(point));
  const line = ([, members], at) =>
    svg(
      "g",
      { class: `series-${at}` },
      svg("polyline", { points: members.map((point) => `${x(point.x)},${y(point.y)}`).join(" ") }),
      members.length <= MOST_DOTS && members.map(dot),
    );
  const axis = marks.map((value, at) => text(x(value), HEIGHT - 8, "middle", places[at]));
  const legend = shortened(drawn.map(([name]) => name)).map((name, at) => html("span", { class: `series-${at}` }, name));
  const cut = groups.length > MOST_LINES && html("small", {}, `and ${groups.length - MOST_LINES} more, not drawn`);
  return [canvas(title, HEIGHT, levels.map(level), axis, drawn.map(line)), html("div", { class: "legend" }, legend, cut)];
}
