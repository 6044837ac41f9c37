// Builds and updates elements. Strings always become text nodes, so data can never turn into markup.

const KEY = "data-key";
const EVENTS = ["onclick", "oninput", "onkeydown", "onsubmit", "ontoggle"];

const isAbsent = (value) => value === null || value === undefined || value === false;
const present = (children) => children.flat(Infinity).filter((child) => !isAbsent(child));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (isAbsent(value)) continue;
    if (EVENTS.includes(name)) node[name] = value;
    // The content security policy refuses a style attribute, but allows the object model.
    else if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name === "key" ? KEY : name, value === true ? "" : value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Makes `parent` show `children`, keeping the nodes that it can, and with them focus, selection and scrolling. */
export function patch(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const spare = Map.groupBy(parent.childNodes, identity);
  const kept = wanted.map((node) => spare.get(identity(node))?.shift());
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  wanted.forEach((node, index) => {
    const old = kept[index];
    if (old) update(old, node);
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? node, next);
  });
}

const identity = (node) => `${node.nodeName} ${node.getAttribute?.(KEY) ?? ""}`;

function update(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  // Whether a <details> is open is the user's choice.
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style") old.style.cssText = node.style.cssText;
    else old.setAttribute(name, value);
  }
  for (const name of EVENTS) old[name] = node[name];
  patch(old, [...node.childNodes]);
}
