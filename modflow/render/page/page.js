// The page's state, and the keys and buttons that change it. The state is the selection and the open
// groups. It is kept in the URL's fragment, here called the address, so that links and Back work.

const MOST_AT_START = 150;  // An overview with more tiles cannot fit, and is not even arranged.
let view, selected = null, selectedEdge = null, matches = [], matchAt = -1, overviewAddress = null;
const changes = [...data.nodes.keys()].filter(node => data.nodes[node].sign);

function arrangedView() {
  const made = buildView(byId("skips").checked);
  arrange(made.root, made.edges, zoomFor);
  return made;
}

// Arrange and draw the view. If the selected item is now hidden, select the group that hides it.
function draw() {
  view = arrangedView();
  drawView(view);
  showKey(view);
  selectedEdge = null;
  if (selected !== null) selected = boxShowing(view, selected)?.item ?? null;
}

// Bring the highlights, the panel and the address up to date with the selection.
function refresh() {
  highlight(view, selected, selectedEdge, matches);
  showDetails(selected, selectedEdge);
  byId("changes").value = changes.includes(selected) ? `${changes.indexOf(selected) + 1} of ${changes.length}` : count(changes.length, "change");
  if (address() !== (location.hash || overviewAddress)) location.hash = address();
}

function select(item) {
  [selected, selectedEdge] = [item, null];
  refresh();
}

function selectEdge(edge) {
  [selected, selectedEdge] = [null, edge];
  refresh();
}

// Open the groups around an item. A repeat stays closed if the item lies in its first block.
function openAround(item) {
  for (const group of groupsAround.get(item)) group.open ||= !group.blocks || startOf(item) >= endOf(group.blocks[0].at(-1));
}

// Select an item, and open, zoom and pan as needed to show it.
function reveal(item) {
  openAround(item);
  // A very large module has no frame while it is open, so close it to have a box to select.
  if (item.items && item.end - item.start > LARGEST_FRAME * data.nodes.length) item.open = false;
  selected = item;
  draw();
  refresh();
  if (camera.zoom < 0.6) zoom(0.9 / camera.zoom);
  keepInSight(view, view.boxOf.get(selected));
}

// Open or close a group. Then show the whole view if it stays legible, or else keep the group in place.
function toggle(group) {
  const before = view.boxOf.get(group);
  group.open = !group.open;
  selected = group;
  draw();
  const after = view.boxOf.get(group);
  if (!after) selected = boxShowing(view, group.start).item;
  if (zoomFor(view.root.width, view.root.height) >= Math.min(camera.zoom, LEGIBLE)) fit(view.root);
  else if (before && after) move((before.x - after.x) * camera.zoom, (before.y - after.y) * camera.zoom);
  refresh();
  keepInSight(view, view.boxOf.get(selected));
}

// Draw again, and fit the view to the window if a `smallestZoom` is given.
function redraw(smallestZoom) {
  draw();
  if (smallestZoom) fit(view.root, smallestZoom);
  refresh();
  keepInSight(view, view.boxOf.get(selected));
}

// Open or close all modules. Repeats are closed, unless one has to show the selection.
function setAll(open) {
  for (const group of groups) group.open = open && !group.blocks;
  if (open && selected !== null) openAround(selected);
  redraw(0.7);
}

// Open as many modules as leave the whole model legible in the window. A diff opens those that changed.
function openOverview() {
  byId("skips").checked = data.showSkips;
  if (data.isDiff) return groups.forEach(group => { group.open = Boolean(group.items && group.changes); });
  openWhatFits(() => {
    if (buildView(false).tiles.length > MOST_AT_START) return false;
    const { width, height } = arrangedView().root;
    return zoomFor(width, height) >= LEGIBLE;
  });
}

function overview() {
  openOverview();
  redraw(LEGIBLE);
}

// Select the next tile in execution order if `by` is 1, or the previous one if it is -1.
function step(by) {
  const box = view.boxOf.get(selected), first = view.tiles.findIndex(tile => tile.chain.includes(box));
  const tile = view.tiles[!box ? 0 : first + (box.children && by > 0 ? 0 : by)];
  if (!tile) return;
  select(tile.item);
  keepInSight(view, tile);
}

function openSelected() {
  if (selected === null) return;
  const closed = [...groupsAround.get(selected), selected].findLast(item => !isNode(item) && !item.open);
  if (closed) toggle(closed);
}

function closeSelected() {
  if (selected === null) return;
  const open = [...groupsAround.get(selected), selected].findLast(item => !isNode(item) && item.open);
  if (open) toggle(open);
}

function search() {
  matches = find(byId("search").value);
  matchAt = -1;
  byId("matches").value = byId("search").value.trim() ? `${matches.length} found` : "";
  showMatches(matches);
  highlight(view, selected, selectedEdge, matches);
}

// Show the next search result if `by` is 1, or the previous one if it is -1.
function nextMatch(by) {
  if (!matches.length) return;
  matchAt = (Math.max(matchAt, by < 0 ? 0 : -1) + by + matches.length) % matches.length;
  byId("matches").value = `${matchAt + 1} of ${matches.length}`;
  reveal(matches[matchAt].item);
}

// Show the next change of a diff after the selection if `by` is 1, or the previous one if it is -1.
function nextChange(by) {
  const from = selected === null ? -by * Infinity : startOf(selected) - (isNode(selected) ? 0 : 0.5);
  const found = by > 0 ? changes.find(node => node > from) ?? changes[0] : changes.findLast(node => node < from) ?? changes.at(-1);
  if (found !== undefined) reveal(found);
}

function clear() {
  byId("search").value = "";
  search();
  select(null);
  canvas.focus();
}

function save() {
  const href = URL.createObjectURL(new Blob([asPicture(view)], { type: "image/svg+xml" }));
  Object.assign(document.createElement("a"), { href, download: `${document.title || "graph"}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
}

// Return the address for the current state, such as `#open=0-2_5&select=conv1`. `open` has ranges of
// the open groups' numbers.
function address() {
  const runs = [];
  for (const { number } of groups.filter(group => group.open)) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number; else runs.push([number, number]);
  }
  const parts = { open: runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join("_") };
  if (byId("skips").checked) parts.skips = "on";
  if (selected !== null) parts.select = nameOf(selected);
  if (selected !== null && !isNode(selected)) parts.group = selected.number;  // A module may be called twice.
  return `#${new URLSearchParams(parts)}`;
}

// Set the state from the address and draw it. An address without `open` shows the overview.
function followAddress() {
  const parts = new URLSearchParams(location.hash.slice(1)), name = parts.get("select");
  if (parts.has("open")) {
    const runs = parts.get("open").split("_").filter(Boolean).map(run => run.split("-").map(Number));
    for (const group of groups) group.open = runs.some(run => run[0] <= group.number && group.number <= run.at(-1));
    byId("skips").checked = parts.has("skips") && data.hasSkips;
  } else {
    openOverview();
  }
  const named = [groups[parts.get("group")], ...data.nodes.keys(), ...groups].find(item => item !== undefined && nameOf(item) === name);
  selected = named ?? null;
  if (selected !== null) openAround(selected);
  draw();
  // Writing the address in its usual form must not add a step to the history.
  if (location.hash) history.replaceState(null, "", address()); else overviewAddress = address();
  fit(view.root, LEGIBLE);
  refresh();
  keepInSight(view, view.boxOf.get(selected));
}

const KEYS = {
  ArrowUp: () => move(0, 60), ArrowDown: () => move(0, -60),
  ArrowLeft: () => move(60, 0), ArrowRight: () => move(-60, 0),
  "+": () => zoom(1.25), "=": () => zoom(1.25), "-": () => zoom(0.8),
  j: () => step(1), k: () => step(-1), f: () => fit(view.root), h: overview,
  o: () => setAll(true), c: () => setAll(false), s: () => byId("skips").click(),
  t: () => setTheme(document.documentElement.dataset.theme !== "dark"), "/": () => byId("search").select(),
  n: () => nextChange(1), p: () => nextChange(-1), Escape: clear, Enter: openSelected, Backspace: closeSelected,
};
const BUTTONS = { overview, "open-all": KEYS.o, "close-all": KEYS.c, "zoom-in": KEYS["+"], "zoom-out": KEYS["-"], fit: KEYS.f, save, theme: KEYS.t,
  "next-change": KEYS.n, "previous-change": KEYS.p };

function listen() {
  listenToPointers();
  canvas.addEventListener("click", () => select(null));
  document.addEventListener("keydown", event => {
    if (event.target === byId("search") && event.key !== "Escape") {
      if (event.key === "Enter") nextMatch(event.shiftKey ? -1 : 1);
    } else if (KEYS[event.key] && !event.ctrlKey && !event.metaKey && !event.altKey) {
      if (event.key === "Enter" && event.target.tagName === "BUTTON") return;  // Enter presses a focused button.
      event.preventDefault();
      KEYS[event.key]();
    }
  });
  // After a click with the mouse, the keys belong to the graph again.
  document.addEventListener("click", event => { if (event.detail && event.target.tagName === "BUTTON") canvas.focus(); });
  for (const [id, action] of Object.entries(BUTTONS)) byId(id).onclick = action;
  byId("search").oninput = search;
  byId("skips").onchange = () => redraw(Math.min(camera.zoom, LEGIBLE));
  addEventListener("hashchange", () => { if ((location.hash || overviewAddress) !== address()) followAddress(); });
  addEventListener("resize", () => keepInSight(view, view.boxOf.get(selected)));
}

function start() {
  index(data.tree, []);
  indexEdges();
  Object.assign(byId("title"), { textContent: data.title, title: data.title });
  for (const note of data.notes) html(byId("notes"), "li", note);
  byId("skips").disabled = !data.hasSkips;
  byId("stepper").hidden = !data.isDiff;
  byId("skips").parentElement.hidden = data.isDiff;
  setTheme(matchMedia("(prefers-color-scheme: dark)").matches);
  listen();
  followAddress();
}

start();
