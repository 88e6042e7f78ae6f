// A graph's nodes as boxes, with rows flowing from the top down.

import { html, svg } from "../dom.js";
import { count, counted, inert, moment, rate, size } from "../words.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [280, 88, 16, 36];

/** Each node stands just above the highest that reads it, and above the middle of those where there is room. */
function layOut(nodes) {
  const readers = (node) => nodes.filter((other) => other.inputs.includes(node.id));
  const places = new Map();
  for (const node of nodes.toReversed()) {
    places.set(node.id, { level: Math.max(-1, ...readers(node).map((reader) => places.get(reader.id).level)) + 1 });
  }
  const wish = (node) => {
    const above = (reader) => places.get(reader.id).column + reader.inputs.indexOf(node.id) - (reader.inputs.length - 1) / 2;
    return readers(node).reduce((sum, reader, _, all) => sum + above(reader) / all.length, 0);
  };
  const levels = Map.groupBy(nodes, (node) => places.get(node.id).level);
  for (let level = 0; level < levels.size; level++) {
    let free = -Infinity;
    for (const node of levels.get(level).toSorted((a, b) => wish(a) - wish(b))) {
      free = (places.get(node.id).column = Math.max(wish(node), free)) + 1;
    }
  }
  const leftmost = Math.min(...[...places.values()].map((place) => place.column));
  for (const place of places.values()) {
    place.x = (place.column - leftmost) * (WIDTH + ACROSS);
    place.y = (levels.size - 1 - place.level) * (HEIGHT + DOWN);
  }
  return places;
}

function facts(node) {
  const others = Object.entries({ rejected: node.rejected, late: node.counts.late, unmatched: node.counts.unmatched });
  return others.filter(([, number]) => number).map(([name, number]) => `${count(number)} ${name}`);
}

function box(node, flagged) {
  const state = node.state_rows > 0 && `keeps ${counted(node.state_rows, "row")}, ${size(node.state_bytes)}`;
  const watermark = node.watermark_ms != null && `watermark ${moment(node.watermark_ms)}`;
  const flow = [`${count(node.rows_in)} in`, `${count(node.rows_out)} out`, ...facts(node)].join(" · ");
  const whole = [inert(node.label), flow, state && `${state}: ${node.keeps}`, watermark].filter(Boolean).join("\n");
  return html(
    "div",
    { class: `node ${node.kind} ${flagged ? "flagged" : ""}`, title: whole },
    html("strong", {}, html("span", { class: "node-id" }, node.id), inert(node.label)),
    html("span", {}, flow),
    (state || watermark) && html("small", {}, state || watermark),
  );
}

function edge(from, to, slot, perSecond) {
  const [x1, y1, x2, y2] = [from.x + WIDTH / 2, from.y + HEIGHT, to.x + WIDTH * slot, to.y - 6];
  const middle = (y1 + y2) / 2;
  return svg(
    "g",
    { class: perSecond ? "edge flowing" : "edge" },
    svg("path", { d: `M${x1} ${y1}C${x1} ${middle} ${x2} ${middle} ${x2} ${y2}` }),
    svg("polygon", { points: `${x2 - 4},${y2 - 1} ${x2 + 4},${y2 - 1} ${x2},${y2 + 6}` }),
    perSecond > 0 && svg("text", { x: (x1 + x2) / 2 + 10, y: middle + 4 }, rate(perSecond)),
  );
}

/** `rates` are the nodes' rows out per second, and `flagged` the ids of those that a finding names. */
export const topology = (nodes, rates, flagged) =>
  graph("Topology", nodes, (node) => box(node, flagged.has(node.id)), (from) => rates[from]);

/** Each node has an `id`, and comes after its `inputs`. `rateOf` takes the ids of an edge's ends. */
export function graph(label, nodes, draw, rateOf) {
  const places = layOut(nodes);
  const width = Math.max(...[...places.values()].map((place) => place.x)) + WIDTH;
  const height = Math.max(...[...places.values()].map((place) => place.y)) + HEIGHT;
  const edges = nodes.map((node) =>
    node.inputs.map((id, at) => edge(places.get(id), places.get(node.id), (at + 1) / (node.inputs.length + 1), rateOf(id, node.id))),
  );
  const boxes = nodes.map((node) => svg("foreignObject", { x: places.get(node.id).x, y: places.get(node.id).y, width: WIDTH, height: HEIGHT }, draw(node)));
  const frame = { class: "topology", tabindex: 0, role: "region", "aria-label": label };
  return html("div", frame, svg("svg", { width, height }, edges, boxes));
}
