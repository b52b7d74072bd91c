// The page's state, and the keys and buttons that change it. The state is the selection, the open groups,
// the theme and the camera. Only Overview and Fit change the zoom unasked, and every other change of the
// drawing keeps the reader's place.

const MOST_AT_START = 150;  // An overview with more tiles cannot fit, and is not even arranged.
// The overview gives no frame to a module with more than this share of all nodes, as a frame cannot span columns.
const LARGEST_FRAME = 0.6;
const COLUMN_PENALTY = 0.96;  // A further column must make the drawing about 4% larger to be worth it.
const READABLE_ZOOM = 0.6;
let view, selected = null, selectedEdge = null, matches = [], matchAt = -1, chosenTheme = null;
const changes = [...data.nodes.keys()].filter(node => data.nodes[node].sign);

// Return the split into columns that fills the window best. If even that is too small to read, return
// the single column, which is easier to scroll through.
function bestColumns(choices) {
  const worth = each => Math.min(1, zoomFor(each.width, each.height)) * COLUMN_PENALTY ** each.starts.length;
  const best = choices.reduce((a, b) => (worth(b) > worth(a) ? b : a));
  return zoomFor(best.width, best.height) > READABLE_ZOOM ? best : choices[0];
}

function arrangedView() {
  const made = buildView(byId("skips").checked);
  arrange(made.root, made.edges, bestColumns);
  return made;
}

// Arrange and draw the view. If the selected item is now hidden, select the group that hides it.
function draw() {
  for (const group of groups) group.unframed &&= group.open && group !== selected;
  view = arrangedView();
  drawView(view);
  showKey(view);
  if (selected !== null) selected = boxShowing(view, selected)?.item ?? null;
  const ends = [selectedEdge?.from, selectedEdge?.to].map(node => view.standIn[node]);
  selectedEdge = view.edges.find(edge => edge.source === ends[0] && edge.target === ends[1]) ?? null;
}

// Make a change and draw again. The selected box stays where it is if it is visible, and otherwise the
// box in the middle of the window does. `held` names another box to keep in its place. A drawing that has
// shrunk enough to fit the window is shown whole.
function redrawInPlace(change, held = null) {
  const box = [held, selected].map(item => view.boxOf.get(item)).find(each => each && visibilityOf(each).isVisible) ?? tileInMiddle(view);
  const tileCount = view.tiles.length;
  change();
  draw();
  const after = view.boxOf.get(box.item) ?? view.standIn[startOf(box.item)];
  move((box.x - after.x) * camera.zoom, (box.y - after.y) * camera.zoom);
  if (view.tiles.length < tileCount && zoomFor(view.root.width, view.root.height) >= camera.zoom) panToShow(view.root);
  keepInSight(view);
  refresh();
}

// Bring the highlights and the panel up to date with the selection.
function refresh() {
  highlight(view, selected, selectedEdge, matches);
  showDetails(selected, selectedEdge);
  byId("changes").value = changes.includes(selected) ? `${changes.indexOf(selected) + 1} of ${changes.length}` : count(changes.length, "change");
}

function select(item, edge = null) {
  [selected, selectedEdge] = [item, edge];
  refresh();
}

// Open the groups around an item. A repeat stays closed if the item lies in its first block.
function openAround(item) {
  for (const group of groupsAround.get(item)) group.open ||= !group.blocks || startOf(item) >= endOf(group.blocks[0].at(-1));
}

// Select an item, and open and pan as needed to show it.
function reveal(item) {
  asHistoryEntry(() => {
    redrawInPlace(() => {
      openAround(item);
      [selected, selectedEdge] = [item, null];
    });
    keepInSight(view, view.boxOf.get(selected));
  }, { isJump: true });
}

// Open or close a group, and pan no further than it takes to show what is in it.
function toggle(group) {
  asHistoryEntry(() => {
    redrawInPlace(() => {
      group.open = !group.open;
      [selected, selectedEdge] = [group, null];
    }, group);
    panToShow(view.boxOf.get(group));
    panToShow(view.standIn[group.start]);
  });
}

// Opening all modules leaves each repeat as it is, since most of a large model lies in its repeats.
function openAll() {
  asHistoryEntry(() => redrawInPlace(() => groups.forEach(group => { group.open ||= !group.blocks; })));
}

function closeAll() {
  asHistoryEntry(() => redrawInPlace(() => groups.forEach(group => { group.open = false; })));
}

function toggleSkips() {
  if (data.hasSkips) asHistoryEntry(() => redrawInPlace(() => { byId("skips").checked = !byId("skips").checked; }));
}

// Open as many modules as leave the whole model legible in the window. A diff opens those that changed.
function openOverview() {
  for (const group of groups) {
    group.unframed = Boolean(group.items) && group.end - group.start > LARGEST_FRAME * data.nodes.length;
    group.open = Boolean(group.items && group.changes);
  }
  if (data.isDiff) return;
  openWhatFits(() => {
    if (buildView(false).tiles.length > MOST_AT_START) return false;
    const { width, height } = arrangedView().root;
    return zoomFor(width, height) >= LEGIBLE;
  });
}

function overview() {
  asHistoryEntry(() => {
    openOverview();
    if (selected?.open && selected.unframed) selected = null;
    draw();
    fit(view.root, LEGIBLE);
    refresh();
    keepInSight(view, view.boxOf.get(selected));
  }, { isJump: true });
}

// Select the next tile in execution order if `by` is 1, or the previous one if it is -1. Without a
// selection, select the first tile that is visible.
function step(by) {
  const box = view.boxOf.get(selected), first = view.tiles.findIndex(tile => tile.chain.includes(box));
  const tile = box ? view.tiles[first + (box.children && by > 0 ? 0 : by)] : view.tiles.find(each => visibilityOf(each).isVisible) ?? tileInMiddle(view);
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
  showMatches(matches, showMatch);
  highlight(view, selected, selectedEdge, matches);
}

// Show a search result, and give its button the focus, so that keys no longer type into the field.
function showMatch(at) {
  matchAt = at;
  byId("matches").value = `${at + 1} of ${matches.length}`;
  reveal(matches[at].item);
  (byId("results").querySelectorAll("button")[at] ?? byId("results")).focus();
}

// Show the next search result if `by` is 1, or the previous one if it is -1.
function nextMatch(by) {
  if (matches.length) showMatch((Math.max(matchAt, by < 0 ? 0 : -1) + by + matches.length) % matches.length);
}

// Show the next change of a diff after the selection if `by` is 1, or the previous one if it is -1.
function nextChange(by) {
  // A group counts as lying just before its first node.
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

// Set the theme to "light" or "dark", or to the system's if it is null.
function setTheme(theme) {
  chosenTheme = theme;
  document.documentElement.dataset.theme = theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
}

const KEYS = {
  ArrowUp: () => move(0, 60), ArrowDown: () => move(0, -60),
  ArrowLeft: () => move(60, 0), ArrowRight: () => move(-60, 0),
  "+": () => zoom(1.25), "=": () => zoom(1.25), "-": () => zoom(0.8),
  j: () => step(1), k: () => step(-1), f: () => fit(view.root), h: overview, o: openAll, c: closeAll, s: toggleSkips,
  t: () => setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark"), "/": () => byId("search").select(),
  n: () => (matches.length ? nextMatch : nextChange)(1), p: () => (matches.length ? nextMatch : nextChange)(-1),
  Escape: clear, Enter: openSelected, Backspace: closeSelected,
};
const BUTTONS = { overview, "open-all": openAll, "close-all": closeAll, "zoom-in": KEYS["+"], "zoom-out": KEYS["-"], fit: KEYS.f, save, theme: KEYS.t,
  "next-change": () => nextChange(1), "previous-change": () => nextChange(-1) };

function onKey(event) {
  const { key, target } = event, isTyping = target === byId("search") && key !== "Escape";
  const isOnShownResult = target === (byId("results").querySelectorAll("button")[matchAt] ?? byId("results"));
  if (key === "Enter" && (isTyping || isOnShownResult)) {
    nextMatch(event.shiftKey ? -1 : 1);
  } else if (isTyping || !KEYS[key] || event.ctrlKey || event.metaKey || event.altKey || (key === "Enter" && target.tagName === "BUTTON")) {
    return;
  } else {
    if (isOnShownResult) canvas.focus();
    KEYS[key]();
  }
  event.preventDefault();
  if (event.repeat) rewriteAddressSoon(); else rewriteAddress();
}

function listen() {
  listenToPointers(rewriteAddressSoon);
  canvas.addEventListener("click", () => select(null));
  document.addEventListener("keydown", onKey);
  // After a click with the mouse, the keys belong to the graph again.
  document.addEventListener("click", event => {
    if (event.target.tagName !== "BUTTON") return;
    if (event.detail) canvas.focus();
    rewriteAddress();
  });
  canvas.addEventListener("click", rewriteAddress);
  for (const [id, action] of Object.entries(BUTTONS)) byId(id).onclick = action;
  byId("search").oninput = search;
  byId("skips").onchange = () => {  // The history needs the state before the tick.
    byId("skips").checked = !byId("skips").checked;
    toggleSkips();
  };
  addEventListener("popstate", followAddress);
  let size = viewport();
  addEventListener("resize", () => {  // A selection that was visible stays so.
    const box = view.boxOf.get(selected);
    keepInSight(view, box && visibilityOf(box, size).isVisible ? box : undefined);
    size = viewport();
  });
}

function start() {
  index(data.tree, []);
  indexEdges();
  Object.assign(byId("title"), { textContent: data.title, title: data.title });
  for (const note of data.notes) html(byId("notes"), "li", note);
  byId("skips").disabled = !data.hasSkips;
  byId("stepper").hidden = !data.isDiff;
  byId("skips").parentElement.hidden = data.isDiff;
  if (!data.nodes.length) return;
  listen();
  followAddress();
}

start();
