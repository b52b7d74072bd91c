// Deciding which boxes and edges to show, given the groups that the reader has opened.
//
// `data.tree`, which document.py writes, nests the nodes' numbers in groups. A group is a module, with
// `items`, or a repeat, with `blocks`. An item is a node's number or a group. A node or a closed module
// is drawn as a tile, and an open module as a frame around its items. A repeat is always a frame: while
// it is closed, it shows only its first block, which stands for all.

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const MOST_SKIPS = 400, LONGEST_LINE = 48, TOGGLE_WIDTH = 18;
const ruler = document.createElement("canvas").getContext("2d");
const groups = [], groupsAround = new Map();
// For each node, its neighbours as pairs of a node's number and whether the edge is a skip.
const sources = data.nodes.map(() => []), targets = data.nodes.map(() => []);

const isNode = item => typeof item === "number";
const startOf = item => (isNode(item) ? item : item.start);
const endOf = item => (isNode(item) ? item + 1 : item.end);
const holds = (item, node) => startOf(item) <= node && node < endOf(item);
const factsOf = item => (isNode(item) ? data.nodes[item] : item);
const nameOf = item => (isNode(item) ? data.nodes[item].id : item.path);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const shorten = text => (text.length > LONGEST_LINE ? `${text.slice(0, 15)}…${text.slice(16 - LONGEST_LINE)}` : text);

// Return a number with three digits and a suffix, such as "11.7M".
function rounded(number) {
  const power = Math.max(0, Math.min(6, Math.floor(Math.log10(Math.abs(number.toPrecision(3)) || 1) / 3)));
  return `${Number((number / 1000 ** power).toPrecision(3))}${" kMGTPE"[power].trim()}`;
}

// Return a name relative to the path `within`. A bare number keeps its parent, as in `mlp.0`.
function relative(name, within) {
  if (!name.startsWith(`${within}.`)) return name;
  const short = name.slice(within.length + 1);
  return /^[\d[]/.test(short) ? name.slice(within.lastIndexOf(".") + 1) : short;
}

// Return the sum of one fact over the items, or undefined if none of them has it.
function sumOver(items, key) {
  const values = items.map(item => factsOf(item)[key]).filter(value => value !== undefined);
  return values.length ? values.reduce((a, b) => a + b) : undefined;
}

// Number the groups, note the groups around each item, and give each group its range and its totals.
function index(items, around) {
  for (const item of items) {
    groupsAround.set(item, around);
    if (isNode(item)) continue;
    const inner = item.items ?? item.blocks.flat();
    item.number = groups.push(item) - 1;
    index(inner, [...around, item]);
    Object.assign(item, { start: startOf(inner[0]), end: endOf(inner.at(-1)), macs: sumOver(inner, "macs") });
    item.value = data.measure?.name === "params" ? item.params : data.measure?.given[item.path] ?? sumOver(inner, "value");
    if (data.isDiff) {
      item.changes = data.nodes.slice(item.start, item.end).filter(node => node.sign).length;
      item.family = item.changes ? "changed" : "same";
    }
  }
}

// Fill in `sources` and `targets` from the edges of all groups.
function indexEdges() {
  for (const group of [data, ...groups]) {
    for (const skip of [false, true]) {
      for (const [from, to] of skip ? group.skips : group.edges) {
        sources[to].push([from, skip]);
        targets[from].push([to, skip]);
      }
    }
  }
}

// Give a box the size of its lines of text, and return the box.
function sized(box) {
  box.lines = box.lines.filter(Boolean);
  const widths = box.lines.map((line, at) => {
    ruler.font = `${at ? "11px" : box.item.blocks ? "600 13px" : "13px"} system-ui, sans-serif`;
    return ruler.measureText(shorten(line)).width;
  });
  box.width = Math.max(...widths) + (isNode(box.item) ? 16 : TOGGLE_WIDTH + 8);
  box.height = (box.children ? 1 : 8) + 14 * box.lines.length;
  return box;
}

// Return the boxes and edges to draw, without positions. `standIn` gives for every node, hidden or not,
// the tile that stands for it. `boxOf` has only the items that are drawn themselves.
function buildView(withSkips) {
  const view = { tiles: [], opened: [data], standIn: new Array(data.nodes.length), boxOf: new Map() };
  const costs = ({ params, macs }) => [params && `${rounded(params)} parameters`, macs && `${rounded(macs)} MACs`].filter(Boolean).join(", ");

  function box(item, lines, children) {
    const made = sized({ item, lines, children, key: view.boxOf.size });
    view.boxOf.set(item, made);
    if (!children) view.standIn.fill(view.tiles[view.tiles.push(made) - 1], startOf(item), endOf(item));
    return made;
  }

  function boxes(items, within) {
    return items.flatMap(item => {
      const facts = factsOf(item), name = relative(nameOf(item), within);
      const typed = [facts.family === "end" ? "" : facts.type, facts.output?.split(",")[0]].filter(Boolean).join("  ");
      const measured = facts.value === undefined ? "" : `${data.measure.name}: ${rounded(facts.value)}`;
      if (facts.sign) return box(item, [`${facts.sign} ${name}`, typed, facts.change ?? facts.brief]);
      if (isNode(item)) return box(item, [name, typed, measured || (facts.family === "module" ? costs(facts) : facts.brief)]);
      if (item.open) view.opened.push(item);
      if (item.items && !item.open && item.changes) return box(item, [`~ ${name}`, typed, count(item.changes, "change")]);
      if (item.items && !item.open) return box(item, [name, typed, measured || costs(item)]);
      if (item.unframed) return boxes(item.items, within);
      if (item.items) return box(item, [name, item.type], boxes(item.items, item.path));
      const lines = [name, item.type, costs(item)];
      if (item.open) return box(item, lines, boxes(item.blocks.flat(), within));
      const children = boxes(item.blocks[0], within), size = (item.end - item.start) / item.blocks.length;
      for (let node = item.start + size; node < item.end; node++) view.standIn[node] = view.standIn[node - size];
      return box(item, lines, children);
    });
  }

  view.root = { children: boxes(data.tree, ""), width: 0, height: 0 };
  return Object.assign(view, edgesOf(view, withSkips));
}

// Return the edges between tiles, and the number of skips that are left out. Each group holds the edges
// that it hides while closed, so only the open groups are read.
function edgesOf({ opened, standIn }, withSkips) {
  const found = new Map();
  for (const skip of [false, true]) {
    for (const [from, to] of opened.flatMap(group => (skip ? group.skips : group.edges))) {
      const source = standIn[from], target = standIn[to], key = source.key * data.nodes.length * 2 + target.key;
      if (!found.has(key)) found.set(key, { source, target, skip, from, to });
      found.get(key).change ??= data.edgeChanges[`${from} ${to}`];
    }
  }
  const all = [...found.values()], direct = all.filter(edge => !edge.skip), skips = all.filter(edge => edge.skip);
  if (!withSkips) return { edges: direct, leftOut: skips.length };
  if (skips.length <= MOST_SKIPS) return { edges: all, leftOut: 0 };
  const nearest = new Map();  // There are too many skips to tell apart, so each tile keeps one.
  for (const edge of skips) if (!(nearest.get(edge.target)?.from > edge.from)) nearest.set(edge.target, edge);
  return { edges: [...direct, ...nearest.values()], leftOut: skips.length - nearest.size };
}

// Return every connection that a drawn edge stands for, as { from, to, skip }. Within a closed repeat
// those are its counterparts in the other blocks, but not the connections from one block to another.
function connectionsOf({ standIn }, edge) {
  const blockOf = (repeat, node) => Math.floor((node - repeat.start) * repeat.blocks.length / (repeat.end - repeat.start));
  const crossesBlocks = (from, to) => groupsAround.get(from).some(group =>
    group.blocks && !group.open && holds(group, to) && blockOf(group, from) !== blockOf(group, to));
  return standIn.flatMap((tile, from) => (tile === edge.source ? targets[from] : [])
    .filter(([to]) => standIn[to] === edge.target && !crossesBlocks(from, to))
    .map(([to, skip]) => ({ from, to, skip })));
}

// Return an item's neighbours outside itself, from `sources` or `targets`, as [node, is a skip] pairs.
// Direct neighbours come first, and then those through skips, nearest first.
function neighbours(item, lists) {
  const found = new Map(), start = startOf(item);
  for (let node = start; node < endOf(item); node++) {
    for (const [other, skip] of lists[node]) if (!holds(item, other)) found.set(other, skip && (found.get(other) ?? true));
  }
  return [...found].sort((a, b) => a[1] - b[1] || (a[1] ? Math.abs(a[0] - start) - Math.abs(b[0] - start) : a[0] - b[0]));
}

// Close everything, and then open the modules that hide the most nodes for as long as `fits()` holds.
// Modules of one class under like paths open together. Stop when only much smaller ones are left.
function openWhatFits(fits) {
  for (const group of groups) group.open = false;
  const kindOf = group => `${group.path.replace(/[^.]*$/, "").replace(/\d+/g, "#")} ${group.type}`;
  const refused = new Set();
  for (let tries = 0; tries < 40; tries++) {
    const kinds = new Map();
    for (const { item } of buildView(false).tiles) {
      if (isNode(item)) continue;
      const kind = kinds.get(kindOf(item)) ?? kinds.set(kindOf(item), { name: kindOf(item), members: [], hidden: 0 }).get(kindOf(item));
      kind.members.push(item);
      kind.hidden += groupsAround.get(item).reduce((nodes, outer) => nodes * (outer.blocks?.length ?? 1), item.end - item.start);
    }
    const ranked = [...kinds.values()].sort((a, b) => b.hidden - a.hidden), next = ranked.find(kind => !refused.has(kind.name));
    if (!next || next.hidden < 0.3 * ranked[0].hidden) return;
    for (const group of next.members) group.open = true;
    if (fits()) continue;
    for (const group of next.members) group.open = false;
    refused.add(next.name);
  }
}
