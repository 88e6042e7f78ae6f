// Building elements. Strings only ever become text nodes and attribute values, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null && child !== "") element.append(child);
  }
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Gives `parent` these children while keeping the nodes that it can, so that focus, scroll and selection stay. */
export function update(parent, ...children) {
  patchChildren(parent, html("div", {}, children));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const present = [...parent.childNodes];
  wanted.forEach((node, at) => (at < present.length ? patch(present[at], node) : parent.append(node)));
  for (const node of present.slice(wanted.length)) node.remove();
}

function patch(node, model) {
  if (node.nodeName !== model.nodeName) return node.replaceWith(model);
  if (node instanceof Text) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  node.onclick = model.onclick;
  patchChildren(node, model);
}
