// The viewer. `data.tree` nests node numbers in modules (`items`) and repeats (`blocks`).
// A closed module is one tile. A closed repeat shows its first block, which stands for all.

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const canvas = byId("canvas"), world = byId("world");
const camera = { x: 0, y: 0, zoom: 1 };
const TILES_AT_START = 90, MOST_SKIPS = 1500, LONGEST_LINE = 60;
const ruler = document.createElement("canvas").getContext("2d");

const groups = [], groupsAround = [], sources = data.nodes.map(() => []), targets = data.nodes.map(() => []);
let tiles = [], opened = [], tileOf = [], edges = [], frames = new Map(), bounds;
let selected = null, matches = [], matchAt = -1;

const isNode = item => typeof item === "number";
const startOf = item => (isNode(item) ? item : item.start);
const endOf = item => (isNode(item) ? item + 1 : item.end);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const shorten = text => (text.length > LONGEST_LINE ? `${text.slice(0, LONGEST_LINE - 1)}…` : text);
const relative = (name, within) => (name.startsWith(`${within}.`) ? name.slice(within.length + 1) : name);

function index(items, around) {
  for (const item of items) {
    if (isNode(item)) { groupsAround[item] = around; continue; }
    const inner = item.items ?? item.blocks.flat();
    groups.push(item);
    index(inner, [...around, item]);
    Object.assign(item, { start: startOf(inner[0]), end: endOf(inner.at(-1)), level: around.length });
  }
}

// ---- From the tree and what is open to boxes and edges

function sized(box) {
  const widths = box.lines.map((line, at) => {
    ruler.font = `${at ? "10px" : box.children ? "600 12px" : "12px"} system-ui, sans-serif`;
    return ruler.measureText(line).width;
  });
  box.width = Math.max(...widths) + 22;
  box[box.children ? "header" : "height"] = (box.children ? 6 : 12) + 14 * box.lines.length;
  return box;
}

function makeTile(item, lines) {
  const tile = sized({ item, lines: lines.filter(Boolean).map(shorten) });
  tiles.push(tile);
  tileOf.fill(tile, startOf(item), endOf(item));
  return tile;
}

function makeBoxes(items, within) {
  return items.map(item => {
    if (isNode(item)) {
      const node = data.nodes[item], type = node.family === "end" ? "" : node.type;
      return makeTile(item, [relative(node.id, within), [type, node.output].filter(Boolean).join("  "), node.brief]);
    }
    if (item.open) opened.push(item);
    const name = relative(item.path, within), weights = count(item.params, "parameter");
    if (item.items && !item.open) {
      return makeTile(item, [`▸ ${name}`, item.type, `${count(item.end - item.start, "node")}, ${weights}`]);
    }
    if (item.items) {
      return sized({ item, lines: [shorten(`▾ ${name}  ${item.type}`)], children: makeBoxes(item.items, item.path) });
    }
    const lines = [shorten(`${item.open ? "▾" : "▸"} ${name}  ${item.type}`), weights];
    if (item.open) return sized({ item, lines, children: makeBoxes(item.blocks.flat(), within) });
    const children = makeBoxes(item.blocks[0], within), size = (item.end - item.start) / item.blocks.length;
    for (let node = item.start + size; node < item.end; node++) tileOf[node] = tileOf[node - size];
    return sized({ item, lines: [...lines, ...item.remarks.map(shorten)], children });
  });
}

function makeEdges() {
  const found = new Map();
  // Each group holds the edges that it hides while it is closed.
  for (const skip of byId("skips").checked ? [false, true] : [false]) {
    for (const [from, to] of opened.flatMap(group => (skip ? group.skips : group.edges))) {
      const source = tileOf[from], target = tileOf[to];
      const key = `${startOf(source.item)} ${startOf(target.item)}`;
      if (!found.has(key)) found.set(key, { source, target, skip });
    }
  }
  const all = [...found.values()];
  if (all.filter(edge => edge.skip).length <= MOST_SKIPS) return all;
  // Too many to tell apart: each tile keeps the one from its nearest source. Details list all.
  const nearest = new Map();
  for (const edge of all) {
    const other = nearest.get(edge.target);
    if (edge.skip && (!other || startOf(other.source.item) < startOf(edge.source.item))) nearest.set(edge.target, edge);
  }
  return [...all.filter(edge => !edge.skip), ...nearest.values()];
}

function buildBoxes() {
  tiles = [];
  opened = [data];
  tileOf = new Array(data.nodes.length);
  return { children: makeBoxes(data.tree, ""), header: 0, width: 0 };
}

// ---- Drawing. Names only ever become text nodes.

function svg(parent, tag, attributes, text) {
  const element = document.createElementNS(canvas.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function html(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function drawBox(box, layers) {
  const { item } = box, isFrame = Boolean(box.children);
  const kind = isFrame ? (item.blocks ? "frame repeat" : "frame") : isNode(item) ? "tile" : "tile closed";
  const name = isNode(item) ? data.nodes[item].id : item.path;
  const attributes = { class: kind, transform: `translate(${box.x} ${box.y})`, "data-name": name };
  box.element = svg(isFrame ? layers.frames : layers.tiles, "g", attributes);
  svg(box.element, "rect", { width: box.width, height: box.height, rx: 7 });
  // A frame's title lies above the edges, and its body below them.
  const face = isFrame ? svg(svg(layers.tiles, "g", { ...attributes, class: kind.replace("frame", "title") }), "g", { class: "handle" }) : box.element;
  if (isFrame) svg(face, "rect", { width: box.width, height: box.header });
  box.lines.forEach((line, at) => {
    const place = isFrame ? { x: 10 } : { x: box.width / 2, "text-anchor": "middle" };
    svg(face, "text", { ...place, y: 17 + 14 * at, class: at ? "small" : "" }, line);
  });
  if (isNode(item)) box.element.style.setProperty("--family", data.families[data.nodes[item].family]);
  else frames.set(item, box);
  face.addEventListener("click", event => {
    event.stopPropagation();
    if (isNode(item)) select(item); else toggle(item);
  });
  box.children?.forEach(child => drawBox(child, layers));
}

function draw() {
  bounds = buildBoxes();
  edges = makeEdges();
  arrange(bounds, edges);
  world.replaceChildren();
  frames = new Map();
  const layers = { frames: svg(world, "g", {}), edges: svg(world, "g", {}), tiles: svg(world, "g", {}) };
  bounds.children.forEach(box => drawBox(box, layers));
  for (const edge of edges) edge.element = svg(layers.edges, "path", { class: edge.skip ? "edge skip" : "edge", d: edge.path });
  highlight();
}

function highlight() {
  const tilesOf = nodes => new Set(nodes.map(node => tileOf[node]));
  const chosen = tileOf[selected];
  const marks = {
    selected: new Set([chosen]),
    feeds: tilesOf(selected === null ? [] : sources[selected]),
    fed: tilesOf(targets[selected] ?? []),
    match: tilesOf(matches),
  };
  for (const tile of tiles) {
    for (const [name, marked] of Object.entries(marks)) {
      tile.element.classList.toggle(name, marked.has(tile) && (tile !== chosen || !name.startsWith("fe")));
    }
  }
  for (const edge of edges) {
    edge.element.classList.toggle("feeds", edge.target === chosen && marks.feeds.has(edge.source));
    edge.element.classList.toggle("fed", edge.source === chosen && marks.fed.has(edge.target));
  }
  world.classList.toggle("has-selection", selected !== null);
}

function showDetails() {
  const panel = byId("details"), node = data.nodes[selected];
  panel.replaceChildren();
  html(panel, "h2", node?.id ?? "Click a layer for its details");
  if (!node) return;
  const list = html(panel, "dl");
  const facts = {
    Type: node.type + (node.functional ? " (weights used without a call)" : ""),
    Configuration: node.config, Input: node.input, Output: node.output,
    Parameters: node.params?.toLocaleString("en"), Frozen: node.frozen?.toLocaleString("en"),
    Cost: node.macs, "Shares weights with": node.tied,
    "Folded ops": node.ops, "Also named": node.aliases,
  };
  for (const [name, value] of Object.entries(facts)) {
    if (value) { html(list, "dt", name); html(list, "dd", value); }
  }
  for (const [name, nodes, style] of [["Fed by", sources[selected], "feeds"], ["Feeds", targets[selected], "fed"]]) {
    if (nodes.length) html(list, "dt", `${name} (${nodes.length})`);
    const entry = html(list, "dd", "", style);
    for (const other of nodes) html(entry, "button", data.nodes[other].id).onclick = () => reveal(other);
  }
}

// ---- Actions

function select(node) {
  selected = node;
  highlight();
  showDetails();
}

function reveal(node) {
  for (const group of groupsAround[node]) {
    const isInFirstBlock = group.blocks && node < endOf(group.blocks[0].at(-1));
    group.open ||= !isInFirstBlock;
  }
  draw();
  select(node);
  bringIntoView(tileOf[node]);
}

function toggle(group) {
  const before = frames.get(group);
  group.open = !group.open;
  draw();
  const after = frames.get(group);  // keep its title where it was
  move((before.x + before.width / 2 - after.x - after.width / 2) * camera.zoom, (before.y - after.y) * camera.zoom);
}

function setAll(open) {
  for (const group of groups) group.open = open && !group.blocks;
  draw();
  fit(0.6);
}

function move(dx, dy) {
  camera.x += dx;
  camera.y += dy;
  world.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.zoom})`);
}

function zoom(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const applied = Math.min(4, Math.max(0.005, camera.zoom * factor)) / camera.zoom;
  camera.zoom *= applied;
  move((camera.x - x) * (applied - 1), (camera.y - y) * (applied - 1));
}

function fit(smallest = 0) {
  const { clientWidth: width, clientHeight: height } = canvas;
  camera.zoom = Math.min(1.2, width / bounds.width, Math.max(smallest, height / bounds.height));
  camera.x = (width - bounds.width * camera.zoom) / 2;
  camera.y = Math.max(0, (height - bounds.height * camera.zoom) / 2);
  move(0, 0);
}

function bringIntoView(tile) {
  if (camera.zoom < 0.6) zoom(0.9 / camera.zoom);
  const x = camera.x + (tile.x + tile.width / 2) * camera.zoom, y = camera.y + tile.y * camera.zoom;
  const { clientWidth: width, clientHeight: height } = canvas;
  if (x < 80 || x > width - 80 || y < 20 || y > height - 80) move(width / 2 - x, height / 2 - y);
}

function step(by) {
  const at = selected === null ? 0 : tiles.indexOf(tileOf[selected]) + by;
  if (tiles[at]) { select(startOf(tiles[at].item)); bringIntoView(tiles[at]); }
}

function search() {
  const wanted = byId("search").value.trim().toLowerCase();
  const fits = node => wanted && `${node.id}\n${node.type}`.toLowerCase().includes(wanted);
  matches = data.nodes.flatMap((node, at) => (fits(node) ? [at] : []));
  matchAt = -1;
  byId("matches").value = wanted ? `${matches.length} found` : "";
  highlight();
}

function nextMatch(by) {
  if (!matches.length) return;
  matchAt = (Math.max(matchAt, by < 0 ? 0 : -1) + by + matches.length) % matches.length;
  byId("matches").value = `${matchAt + 1} of ${matches.length}`;
  reveal(matches[matchAt]);
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
}

const KEYS = {
  ArrowUp: () => move(0, 60), ArrowDown: () => move(0, -60),
  ArrowLeft: () => move(60, 0), ArrowRight: () => move(-60, 0),
  "+": () => zoom(1.25), "=": () => zoom(1.25), "-": () => zoom(0.8),
  j: () => step(1), k: () => step(-1), f: () => fit(), o: () => setAll(true), c: () => setAll(false),
  s: () => byId("skips").click(), t: () => byId("theme").click(), "/": () => byId("search").select(),
  Escape: () => select(null),
  Enter: () => {
    const shown = (groupsAround[selected] ?? []).filter(group => frames.has(group) && !group.open);
    if (shown.length) toggle(shown.at(-1));
  },
  Backspace: () => {
    const shown = (groupsAround[selected] ?? []).filter(group => frames.has(group) && group.open);
    if (shown.length) toggle(shown.at(-1));
  },
};

function listen() {
  let dragged = 0;
  canvas.addEventListener("pointerdown", () => { dragged = 0; });
  canvas.addEventListener("pointermove", event => {
    if (!event.buttons) return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    move(event.movementX, event.movementY);
  });
  canvas.addEventListener("click", event => { if (dragged > 4) event.stopPropagation(); }, true);
  canvas.addEventListener("click", () => select(null));
  canvas.addEventListener("wheel", event => {
    event.preventDefault();
    const corner = canvas.getBoundingClientRect();
    if (!event.ctrlKey && !event.metaKey) move(-event.deltaX, -event.deltaY);
    else zoom(Math.exp(-event.deltaY / 300), event.clientX - corner.left, event.clientY - corner.top);
  }, { passive: false });
  document.addEventListener("keydown", event => {
    if (event.target === byId("search")) {
      if (event.key === "Enter") nextMatch(event.shiftKey ? -1 : 1);
      if (event.key === "Escape") canvas.focus();
    } else if (KEYS[event.key] && !event.ctrlKey && !event.metaKey && !event.altKey) {
      if (event.key === "Enter" && event.target.tagName === "BUTTON") return;
      event.preventDefault();
      KEYS[event.key]();
    }
  });
  byId("search").oninput = search;
  byId("skips").onchange = draw;
  byId("open-all").onclick = () => setAll(true);
  byId("close-all").onclick = () => setAll(false);
  byId("fit").onclick = () => fit();
  byId("theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
}

function start() {
  index(data.tree, []);
  const pairs = [data, ...groups].flatMap(group => [...group.edges, ...group.skips]);
  for (const [from, to] of pairs.sort((a, b) => a[0] - b[0] || a[1] - b[1])) {
    sources[to].push(from);
    targets[from].push(to);
  }
  byId("title").textContent = data.title;
  for (const note of data.notes) html(byId("notes"), "li", note);
  Object.assign(byId("skips"), { checked: data.showSkips, disabled: !data.hasSkips });
  if (!data.hasSkips) html(byId("notes"), "li", "This graph has too many skips for the page to hold.");
  setTheme(matchMedia("(prefers-color-scheme: dark)").matches);
  // Open as many levels as can be taken in.
  for (let level = Math.max(0, ...new Set(groups.map(group => group.level + 1))); level >= 0; level--) {
    for (const group of groups) group.open = !group.blocks && group.level < level;
    buildBoxes();
    if (tiles.length <= TILES_AT_START) break;
  }
  listen();
  draw();
  showDetails();
  fit(0.8);
}

start();
