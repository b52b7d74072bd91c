// Drawing an arranged view as SVG, and highlighting the selection.
// Users' text is only ever set as `textContent` or as an attribute's value, so it cannot become markup.

const canvas = byId("canvas"), world = byId("world");

// Append an SVG element to `parent`, and return the element. `html` does the same for HTML.
function svg(parent, tag, attributes, text) {
  const element = document.createElementNS(canvas.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function html(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function onClick(element, action) {
  element.addEventListener("click", event => { event.stopPropagation(); action(); rewriteAddress(); });
}

// Return the colour scale for `color_by` over the shown tiles, or null if the page has no such numbers.
function scaleOf(view) {
  if (!data.measure) return null;
  const values = [0, ...view.tiles.map(tile => factsOf(tile.item).value ?? 0)], { ramp } = data.measure;
  const low = least(values, Number), span = most(values, Number) - low || 1;
  const color = value => {
    const place = (value - low) / span * (ramp.length - 1), at = Math.min(Math.floor(place), ramp.length - 2);
    return `color-mix(in srgb, ${ramp[at]}, ${ramp[at + 1]} ${100 * (place - at)}%)`;
  };
  return { color, stops: ramp.map((fill, at) => [rounded(low + span * at / (ramp.length - 1)), fill]) };
}

// Draw a tile, or a frame with all that is in it. A frame's title goes into the tiles' layer, above the
// edges, so that it can be clicked.
function drawBox(box, layers, scale) {
  const { item } = box, isFrame = Boolean(box.children), facts = factsOf(item);
  const kind = isFrame ? (item.blocks ? "frame repeat" : "frame") : isNode(item) ? "tile" : "tile closed";
  const attributes = { class: kind, transform: `translate(${box.x} ${box.y})`, "data-name": nameOf(item) };
  box.element = svg(isFrame ? layers.frames : layers.tiles, "g", attributes);
  svg(box.element, "rect", { width: box.width, height: box.height, rx: 7 });
  let face = box.element;
  if (isFrame) {
    face = svg(svg(layers.tiles, "g", { ...attributes, class: kind.replace("frame", "title") }), "g", { class: "handle" });
    svg(face, "rect", { width: box.titleWidth, height: box.header + 4 });
  } else {
    face.style.setProperty("--family", data.families[facts.family ?? "module"]);
    if (data.isDiff) face.classList.add(facts.family);
    face.classList.toggle("measured", Boolean(scale));
    if (scale) face.style.setProperty("--heat", facts.value === undefined ? "#f0f0f0" : scale.color(facts.value));
  }
  svg(face, "title", {}, [nameOf(item), ...box.lines.slice(1), ...(facts.ops ? [facts.ops] : item.remarks ?? [])].join("\n"));
  box.lines.forEach((line, at) => {
    const place = isNode(item) ? { x: box.width / 2, "text-anchor": "middle" } : { x: TOGGLE_WIDTH };
    svg(face, "text", { ...place, y: 15 + 14 * at, class: at ? "small" : "" }, shorten(line));
  });
  onClick(face, () => (selected === item && !isNode(item) ? toggle(item) : select(item)));
  if (!isNode(item)) {
    svg(face, "text", { x: 6, y: 15, class: "small" }, item.open ? "▾" : "▸");
    onClick(svg(svg(face, "g", {}), "rect", { class: "toggle", width: TOGGLE_WIDTH, height: 22, rx: 7 }), () => toggle(item));
  }
  box.children?.forEach(child => drawBox(child, layers, scale));
}

// Return the SVG path along an edge's vertical stretches, with a curve from each to the next.
function pathOf(points) {
  let path = `M${points[0].join(" ")}`;
  for (let at = 2; at < points.length; at += 2) {
    const [[fromX, fromY], [x, y]] = [points[at - 1], points[at]], half = (fromY + y) / 2;
    if (Math.abs(x - fromX) >= 0.5) path += `V${fromY}C${fromX} ${half} ${x} ${half} ${x} ${y}`;
  }
  return `${path}V${points.at(-1)[1]}`;
}

// Replace the drawing. Each edge gets a wider, invisible path as well, which is easier to click.
function drawView(view) {
  world.replaceChildren();
  const layers = { frames: svg(world, "g", {}), edges: svg(world, "g", {}), tiles: svg(world, "g", {}) };
  view.scale = scaleOf(view);
  view.root.children.forEach(box => drawBox(box, layers, view.scale));
  for (const edge of view.edges) {
    edge.path = pathOf(edge.points);
    const reach = svg(layers.edges, "path", { class: "reach", d: edge.path });
    svg(reach, "title", {}, `${nameOf(edge.source.item)} → ${nameOf(edge.target.item)}`);
    onClick(reach, () => select(null, edge));
    edge.element = svg(layers.edges, "path", { class: edge.skip ? "edge skip" : "edge", d: edge.path });
    if (edge.change) edge.element.classList.add(edge.change);
  }
}

// Return an item's own box, or else that of the innermost drawn group around it. An item in a later
// block of a closed repeat thus gets the repeat's frame, and not its counterpart in the first block.
function boxShowing(view, item) {
  return view.boxOf.get(item) ?? view.boxOf.get(groupsAround.get(item).findLast(group => view.boxOf.has(group)));
}

// Set the CSS classes that mark the selected item or edge, its neighbours and the search's matches.
function highlight(view, item, edge, matches) {
  const showing = items => new Set(items.map(each => boxShowing(view, each)));
  const around = lists => (item === null ? [] : neighbours(item, lists).map(([node]) => node));
  const chosen = view.boxOf.get(item), isInside = tile => item !== null && holds(item, startOf(tile.item));
  const marks = {
    feeds: edge ? new Set([edge.source]) : showing(around(sources)),
    fed: edge ? new Set([edge.target]) : showing(around(targets)),
    match: showing(matches.map(match => match.item)),
  };
  for (const box of view.boxOf.values()) {
    box.element.classList.toggle("selected", box === chosen);
    for (const [name, marked] of Object.entries(marks)) box.element.classList.toggle(name, marked.has(box));
  }
  const isMarked = (marked, tile) => tile.chain.some(box => marked.has(box));
  for (const each of view.edges) {
    const enters = isInside(each.target), leaves = isInside(each.source);
    each.element.classList.toggle("feeds", enters && !leaves && isMarked(marks.feeds, each.source));
    each.element.classList.toggle("fed", leaves && !enters && isMarked(marks.fed, each.target));
    each.element.classList.toggle("selected", each === edge);
  }
  world.classList.toggle("has-selection", item !== null || Boolean(edge));
}
