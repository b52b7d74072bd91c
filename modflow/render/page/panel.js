// The panel beside the graph: the details of the selection, the search results and the colour key.

const MOST_LISTED = 200;

// Add a button that selects an item and brings it into sight.
function link(parent, item, text = nameOf(item)) {
  html(parent, "button", text).onclick = () => reveal(item);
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
    links("From", [edge.from], "feeds");
    links("To", [edge.to], "fed");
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

// Return the nodes and modules whose path, class or alias contains the text, exact paths first.
// If there is none, take the text for a state_dict key such as `module.conv1.weight`, and return
// the module with the longest path in that key.
function find(text) {
  const wanted = text.trim().replace(/^["']|["'],?$/g, "").toLowerCase();
  if (!wanted) return [];
  const framed = new Set(groups.map(group => group.path));
  const known = [
    ...data.nodes.map((node, item) => ({ item, name: node.id, type: node.type ?? "", more: node.aliases ?? "" })),
    ...groups.filter(group => group.items).map(item => ({ item, name: item.path, type: item.type })),
    ...data.modules.filter(([name]) => !framed.has(name)).map(([name, type, item]) => ({ item, name, type })),
  ];
  const found = known.filter(({ name, type, more = "" }) => `${name}\n${type}\n${more}`.toLowerCase().includes(wanted));
  if (found.length) {
    const isExact = match => match.name.toLowerCase() === wanted;
    return found.sort((a, b) => isExact(b) - isExact(a) || startOf(a.item) - startOf(b.item) || endOf(b.item) - endOf(a.item));
  }
  const holders = known.filter(({ name }) => `.${wanted}`.includes(`.${name.toLowerCase()}.`));
  return holders.sort((a, b) => b.name.length - a.name.length).slice(0, 1);
}

function showMatches(matches) {
  const list = byId("results");
  list.replaceChildren();
  if (matches.length) html(list, "h2", "Found");
  for (const { item, name, type } of matches.slice(0, MOST_LISTED)) {
    link(list, item, `${name}  ${type}${name === nameOf(item) ? "" : `, in ${nameOf(item)}`}`);
  }
  if (matches.length > MOST_LISTED) html(list, "p", `and ${matches.length - MOST_LISTED} more`);
}

// Explain the colours of a view, and say which edges it leaves out.
function showKey(view) {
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
