// Keeping the page's state in the URL's fragment, here called the address, so that links, reloading
// and Back work. An address looks like `#open=0-2_5&select=conv1&at=12_40_-8_1.25`.
//
// Opening, closing and jumping add an entry to the history. Selecting, panning and the theme only
// rewrite the current entry. Each entry counts the jumps before it: Back over a jump returns to the
// earlier place, and Back over anything else keeps the place to which the reader has panned since.

let jumps = 0, pendingRewrite = null;
let cameraOnArrival = null;  // The camera, as JSON, when the current entry was made or returned to.

// Return the numbers of the groups that have a flag as ranges, such as `0-2_5`.
function rangesOf(flag) {
  const runs = [];
  for (const { number } of groups.filter(group => group[flag])) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number; else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join("_");
}

function setRanges(flag, text) {
  const runs = (text ?? "").split("_").filter(Boolean).map(run => run.split("-").map(Number));
  for (const group of groups) group[flag] = runs.some(run => run[0] <= group.number && group.number <= run.at(-1));
}

// Return the page's URL with the address of the current state.
function currentUrl() {
  const parts = { open: rangesOf("open") }, { node, x, y } = placeInMiddle(view);
  if (rangesOf("unframed")) parts.unframed = rangesOf("unframed");
  if (byId("skips").checked) parts.skips = "on";
  if (selected !== null) parts.select = nameOf(selected);
  if (selected !== null && !isNode(selected)) parts.group = selected.number;  // A module may be called twice.
  if (selectedEdge) parts.edge = `${selectedEdge.from}-${selectedEdge.to}`;
  if (chosenTheme) parts.theme = chosenTheme;
  parts.at = [node, x.toFixed(1), y.toFixed(1), camera.zoom.toPrecision(5)].map(Number).join("_");
  return `${location.href.split("#")[0]}#${new URLSearchParams(parts)}`;
}

function rewriteAddress() {
  clearTimeout(pendingRewrite);
  history.replaceState({ jumps }, "", currentUrl());
}

// Browsers refuse many rewrites in a short time, so a drag or a held key writes only when it pauses.
function rewriteAddressSoon() {
  clearTimeout(pendingRewrite);
  pendingRewrite = setTimeout(rewriteAddress, 100);
}

// Run an action, and make it an entry in the history if it changes what is drawn or is a jump.
function asHistoryEntry(action, { isJump = false } = {}) {
  const drawn = () => `${rangesOf("open")} ${rangesOf("unframed")} ${byId("skips").checked}`;
  const before = { url: currentUrl(), drawn: drawn() };
  action();
  if (currentUrl() === before.url || (!isJump && drawn() === before.drawn)) return;
  clearTimeout(pendingRewrite);
  history.replaceState({ jumps }, "", before.url);
  jumps += isJump;
  history.pushState({ jumps }, "", currentUrl());
  cameraOnArrival = JSON.stringify(camera);
}

// Set the state from the address and draw it. An address without `open` shows the overview.
function followAddress() {
  clearTimeout(pendingRewrite);
  const parts = new URLSearchParams(location.hash.slice(1)), name = parts.get("select");
  const crossesNoJump = history.state?.jumps === jumps, pannedSinceArrival = JSON.stringify(camera) !== cameraOnArrival;
  const keptPlace = view && crossesNoJump && pannedSinceArrival ? placeInMiddle(view) : null;
  if (!view || !history.state) setTheme(["light", "dark"].find(theme => theme === parts.get("theme")) ?? chosenTheme);
  jumps = history.state?.jumps ?? jumps + 1;
  if (parts.has("open")) {
    setRanges("open", parts.get("open"));
    setRanges("unframed", parts.get("unframed"));
    byId("skips").checked = parts.has("skips") && data.hasSkips;
  } else {
    byId("skips").checked = data.showSkips;
    openOverview();
  }
  selected = [groups[parts.get("group")], ...data.nodes.keys(), ...groups].find(item => item !== undefined && nameOf(item) === name) ?? null;
  if (selected !== null) openAround(selected);
  const [from, to] = (parts.get("edge") ?? "").split("-").map(Number);
  selectedEdge = { from, to };
  draw();
  const [node, x, y, scale] = (parts.get("at") ?? "").split("_").map(Number);
  if (keptPlace) {
    goTo(view, keptPlace);
  } else if (view.standIn[node] && Number.isFinite(x + y) && scale > 0) {
    zoom(scale / camera.zoom);
    goTo(view, { node, x, y });
  } else {
    fit(view.root, LEGIBLE);
    keepInSight(view, view.boxOf.get(selected));
  }
  refresh();
  cameraOnArrival = JSON.stringify(camera);
  if (location.hash) rewriteAddress();
}
