// The panel beside the graph: the details of the selection, the search results and the colour key.

const MOST_LISTED = 200;

// Add a button that selects an item and brings it into sight.
function link(parent, item) {
  html(parent, "button", nameOf(item)).onclick = () => reveal(item);
}

// Show the facts and neighbours of the selected item, or the two ends of the selected edge.
function showDetails(item, edge) {
  const panel = byId("details");
  panel.replaceChildren();
  panel.parentElement.scrollTop = 0;
  html(panel, "h2", edge ? (edge.change ? `An edge, ${edge.change}` : edge.skip ? "A skip" : "An edge") : item === null ? "Click a box or an edge for its details" : nameOf(item));
  const list = html(panel, "dl");
  const links = (name, nodes, style) => {
    if (!nodes.length) return;
    html(list, "dt", `${name} (${nodes.length})`);
    const entry = html(list, "dd", "", style);
    for (const node of nodes) link(entry, node);
  };
  if (edge) {
    const all = connectionsOf(view, edge), own = all.filter(each => each.skip === edge.skip);
    const ends = (connections, end) => [...new Set(connections.map(each => each[end]))].sort((a, b) => a - b);
    const sides = [["From", "from", "feeds"], ["To", "to", "fed"]];
    for (const [name, end, style] of sides) links(name, ends(own, end), style);
    for (const [name, end, style] of sides) links(`${name}, through skips`, ends(all, end).filter(node => !own.some(each => each[end] === node)), style);
  }
  if (item === null) return;
  const node = factsOf(item);
  const facts = {
    Change: node.sign && (node.change ?? node.family), Type: (node.type ?? "") + (node.functional ? " (weights used without a call)" : ""),
    Configuration: node.config, Source: node.source, Input: node.input, Output: node.output,
    Nodes: isNode(item) ? "" : String(item.end - item.start), Wiring: node.remarks?.join("; "),
    Parameters: node.params?.toLocaleString("en"), Frozen: node.frozen?.toLocaleString("en"),
    Cost: node.macs && `${rounded(node.macs)} MACs`, "Shares weights with": node.tied,
    "Folded ops": node.ops, "Also named": node.aliases,
  };
  const measured = node.value === undefined ? [] : [[data.measure.name, rounded(node.value)]];
  for (const [name, value] of [...Object.entries(facts), ...measured]) {
    if (value) { html(list, "dt", name); html(list, "dd", value); }
  }
  const sides = [["Fed by", neighbours(item, sources), "feeds"], ["Feeds", neighbours(item, targets), "fed"]];
  for (const skips of [false, true]) {
    for (const [name, found, style] of sides) {
      links(skips ? `${name}, through skips` : name, found.filter(([, skip]) => skip === skips).map(([other]) => other), style);
    }
  }
}

// List the search results. A click on one calls `onChosen` with its index.
function showMatches(matches, onChosen) {
  const list = byId("results");
  list.replaceChildren();
  if (matches.length) html(list, "h2", "Found");
  matches.slice(0, MOST_LISTED).forEach(({ item, name, type }, at) => {
    const text = `${name}  ${type}`.trimEnd() + (`${name}.`.startsWith(`${nameOf(item)}.`) ? "" : `, in ${nameOf(item)}`);
    html(list, "button", text).onclick = () => onChosen(at);
  });
  if (matches.length > MOST_LISTED) html(list, "p", `and ${matches.length - MOST_LISTED} more`);
}

// Explain the colours of a view, say which edges it leaves out, and offer to close the unframed modules.
function showKey(view) {
  byId("unframed").replaceChildren();
  for (const group of view.opened.filter(each => each.unframed)) html(byId("unframed"), "button", `Close ${group.path}`).onclick = () => toggle(group);
  const key = byId("key"), swatch = (text, look) => Object.assign(html(key, "span", text).style, look);
  key.replaceChildren();
  if (view.scale) {
    swatch(`${data.measure.name}:`, {});
    for (const [text, background] of view.scale.stops) swatch(text, { background, color: "#1c2026", borderColor: "#cfd3d9" });
  } else {
    for (const family of new Set(view.tiles.map(tile => factsOf(tile.item).family ?? "module"))) {
      const borderColor = data.families[family];
      swatch(data.meanings[family], { borderColor, background: `color-mix(in srgb, ${borderColor} 17%, var(--page))` });
    }
  }
  if (view.edges.some(edge => edge.skip)) swatch("dashed: a skip, beside a longer path", {});
  if (view.edges.some(edge => edge.change === "added")) swatch("thick arrow: added", {});
  if (view.edges.some(edge => edge.change === "removed")) swatch("dotted arrow: removed", {});

  const sentences = [];
  if (!data.hasSkips) sentences.push("This graph has too many skips for the page to hold, so all are left out.");
  else if (view.leftOut && !byId("skips").checked) sentences.push(`Left out: ${count(view.leftOut, "skip")}. Tick Skips to draw them.`);
  else if (view.leftOut) sentences.push(`Left out: ${count(view.leftOut, "skip")}. Each box keeps its nearest, and its details list all.`);
  if ([...view.boxOf.keys()].some(item => item.blocks && !item.open)) {
    sentences.push("A closed repeat leaves out the edges between its blocks; its details name them.");
  }
  byId("left-out").textContent = sentences.join(" ");
}
