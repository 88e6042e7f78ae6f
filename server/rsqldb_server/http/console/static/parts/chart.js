// A result's chart: lines over a time or a number, and bars for anything else.

import { html, svg, update } from "../dom.js";
import { inert, isNumeric, isTime, moment, roughly, spelt } from "../words.js";
import { empty, field } from "./blocks.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [520, 250, 48, 36, 12, 28];
const [MOST_BARS, MOST_LINES, MOST_DOTS] = [20, 6, 60];
const [BAR_PITCH, BAR_LEFT, BAR_RIGHT, LABEL_CHARACTERS] = [26, 116, 96, 16];

let wasOpen = false;

export class Chart {
  #plot = html("div");

  constructor(columns, redraw) {
    const numbers = columns.filter(({ type }) => isNumeric(type));
    const labels = columns.filter(({ type }) => !isNumeric(type) && !isTime(type));
    const time = columns.find(({ type }) => isTime(type));
    this.chosen = { x: time ?? labels[0] ?? columns[0], y: numbers.at(-1), split: time && labels[0] };
    const choice = (role, label, offered) => {
      const options = offered.map((each) => html("option", { selected: each === this.chosen[role] }, each?.name ?? "–"));
      const onchange = ({ target }) => {
        this.chosen[role] = offered[target.selectedIndex];
        redraw();
      };
      return field(label, html("select", { onchange }, options));
    };
    this.splitting = choice("split", "A line for each", [undefined, ...labels]);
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
    const points = rows
      .map((row) => ({
        label: inert(spelt(row[x.name])),
        text: spelt(row[y.name]),
        line: split ? inert(spelt(row[split.name])) : y.name,
        x: continuous ? position(row[x.name], x.type) : 0,
        y: position(row[y.name], y.type),
      }))
      .filter((point) => Number.isFinite(point.x) && Number.isFinite(point.y));
    const title = `${y.name} by ${x.name}`;
    this.splitting.hidden = !continuous;
    if (!points.length) update(this.#plot, empty("Nothing to draw", `No row has both ${x.name} and ${y.name}.`));
    else update(this.#plot, continuous ? lines(title, points, isTime(x.type)) : bars(title, points));
  }
}

function position(value, type) {
  if (value === null) return NaN;
  return isTime(type) ? Date.parse(value.replace(" ", "T").replace(/(T[\d:.]+)$/, "$1Z")) : Number(spelt(value));
}

const extent = (values) => [Math.min(...values), Math.max(...values)];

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

const shortened = (label) => (label.length > LABEL_CHARACTERS ? `${label.slice(0, LABEL_CHARACTERS - 1)}…` : label);

function bars(title, all) {
  const points = all.toSorted((a, b) => b.y - a.y).slice(0, MOST_BARS);
  const x = scale(extent([0, ...points.map((point) => point.y)]), BAR_LEFT, WIDTH - BAR_RIGHT);
  const bar = (point, at) => {
    const [from, to] = extent([x(0), x(point.y)]);
    return svg(
      "g",
      { class: "series-0", transform: `translate(0 ${at * BAR_PITCH})` },
      tip(point),
      text(BAR_LEFT - 10, 18, "end", shortened(point.label)),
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
  const part = last - first > 3 * 86_400_000 ? [0, 10] : last - first > 43_200_000 ? [5, 16] : [11, 19];
  const place = (value) => (overTime ? moment(value).slice(...part) : String(+value.toPrecision(6)));
  const level = (value) => [
    svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
    text(LEFT - 8, y(value) + 4, "end", roughly(value)),
  ];
  const marks = [...new Set([0, 1, 2, 3, 4].map((at) => first + ((last - first) * at) / 4))];
  const dot = (point) => svg("circle", { cx: x(point.x), cy: y(point.y), r: 3 }, tip(point));
  const line = ([, members], at) =>
    svg(
      "g",
      { class: `series-${at}` },
      svg("polyline", { points: members.map((point) => `${x(point.x)},${y(point.y)}`).join(" ") }),
      members.length <= MOST_DOTS && members.map(dot),
    );
  const axis = marks.map((value) => text(x(value), HEIGHT - 8, "middle", place(value)));
  const legend = drawn.map(([name], at) => html("span", { class: `series-${at}` }, shortened(name)));
  const cut = groups.length > MOST_LINES && html("small", {}, `and ${groups.length - MOST_LINES} more, not drawn`);
  return [canvas(title, HEIGHT, levels.map(level), axis, drawn.map(line)), html("div", { class: "legend" }, legend, cut)];
}
