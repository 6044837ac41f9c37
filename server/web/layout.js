// Places the dependency graph in layers, from left to right.

export const NODE = { width: 176, height: 32 };
const LAYER_GAP = 64;
const ROW_GAP = 12;
const MARGIN = 20;

export const nodeId = ({ kind, name }) => `${kind}:${name}`;

/** Nodes that know their `inputs` and `outputs`. */
export function link(tables) {
  const nodes = new Map(tables.map((table) => [nodeId(table), { ...table, id: nodeId(table), outputs: [] }]));
  for (const node of nodes.values()) {
    node.inputs = node.uses.map((used) => nodes.get(nodeId(used))).filter(Boolean);
    for (const input of node.inputs) input.outputs.push(node);
  }
  return [...nodes.values()];
}

/** The given nodes, all that they use, and all that uses them. */
export function lineage(nodes) {
  const reach = (direction) => {
    const found = new Set(nodes);
    for (const node of found) node[direction].forEach((next) => found.add(next));
    return found;
  };
  return new Set([...reach("inputs"), ...reach("outputs")]);
}

// An edge that skips layers gets an empty slot in each, so that it does not pass behind other nodes.
// Edges from one node share those slots.
function assignLayers(nodes) {
  const shown = new Set(nodes);
  const layers = [];
  const slots = new Map();
  const edges = [];
  const add = (slot) => {
    (layers[slot.layer] ??= []).push(slot);
    return slot;
  };
  function place(node) {
    if (slots.has(node)) return slots.get(node);
    slots.set(node, null); // Cuts a cycle.
    const inputs = node.inputs.filter((input) => shown.has(input)).map(place).filter(Boolean);
    const layer = Math.max(-1, ...inputs.map((input) => input.layer)) + 1;
    const slot = add({ node, layer, height: NODE.height, before: [] });
    for (const input of inputs) {
      const route = [input];
      while (route.at(-1).layer < layer - 1) {
        const last = route.at(-1);
        route.push((last.onward ??= add({ layer: last.layer + 1, height: 0, before: [last] })));
      }
      slot.before.push(route.at(-1));
      edges.push({ from: input.node, to: node, route: [...route, slot] });
    }
    slots.set(node, slot);
    return slot;
  }
  nodes.forEach(place);
  return { layers, edges };
}

/** Puts each slot as near to the height that it `wants` as those above it allow. */
function stack(layer, wants) {
  const order = layer.map((slot) => ({ slot, y: wants(slot) })).sort((a, b) => a.y - b.y);
  let top = MARGIN;
  for (const { slot, y } of order) {
    slot.y = Math.max(y, top + slot.height / 2);
    top = slot.y + slot.height / 2 + ROW_GAP;
  }
}

/** Gives each slot its left edge `x` and its middle `y`. */
export function layOut(nodes) {
  const { layers, edges } = assignLayers(nodes);
  const meanInput = ({ before }) => before.reduce((sum, { y }) => sum + y, 0) / (before.length || 1);
  for (const layer of layers) stack(layer, meanInput);
  // Each source moves down beside its first table, which keeps the edges short.
  const firstUse = (slot) => {
    const users = layers[1].filter(({ before }) => before.includes(slot));
    return users.length > 0 ? Math.min(...users.map(({ y }) => y)) : slot.y;
  };
  if (layers.length > 1) stack(layers[0], firstUse);
  const slots = layers.flat();
  for (const slot of slots) slot.x = MARGIN + slot.layer * (NODE.width + LAYER_GAP);
  return {
    slots: slots.filter((slot) => slot.node).sort((a, b) => a.x - b.x || a.y - b.y),
    edges,
    width: Math.max(0, ...slots.map(({ x }) => x + NODE.width)) + MARGIN,
    height: Math.max(0, ...slots.map(({ y }) => y + NODE.height / 2)) + MARGIN,
  };
}
