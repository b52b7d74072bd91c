// Layered layout of nested boxes, from top to bottom. picture/arranging/ has the same algorithm.
//
// Every box has a `width` and a `height`. A frame is a box with `children`, in execution order, and
// starts with the size of its title. Each frame is laid out by itself, innermost first: its children
// go into rows, each below all that feed it. An edge gets an empty slot in every row that it passes
// and bends only between rows, so it crosses no box. With a → b, b → c and a → c, the rows are [a],
// [b, slot] and [c]. A cell is a box or a slot, and its `axis` is where it lines up with other rows.

const PADDING = 8, ROW_GAP = 18, GAP = 14, LANE = 8, MOST_EXTRA_GAP = 20, MOST_COLUMNS = 6;
const WIDEST_ROW = 1100;  // Boxes that do not fit side by side continue in another row.

// Set each box's `x` and `y`, and each edge's SVG `path`. `zoomFor(width, height)` gives the zoom at
// which a drawing of that size fits the window.
function arrange(root, edges, zoomFor) {
  const frames = [];
  (function visit(box, chain) {
    Object.assign(box, { chain: [...chain, box], axis: box.width / 2, entry: box.width / 2, weight: 0.02 });
    if (!box.children) return;
    box.passages = [];
    box.children.forEach((child, order) => { child.order = order; visit(child, box.chain); });
    frames.push(box);
  })(root, []);
  edges.forEach(addPassages);
  frames.forEach(arrangeFrame);
  const columns = bestColumns(root, zoomFor, !edges.some(edge => edge.loop === root));
  columns.starts.forEach((start, column) => {
    for (const row of root.rows.slice(start, columns.starts[column + 1])) moveRow(row, ...columns.shifts[column]);
  });
  Object.assign(root, { x: 0, y: 0, width: columns.width, height: columns.height });
  for (const edge of edges) route(edge, root, columns);
}

// Cut an edge into passages, one for each frame that it runs through: out of the frames around its
// source, across the frame that holds both ends, and into the frames around its target. `from` is
// null where it enters at the top, and `to` where it leaves at the bottom. An edge that leads
// backwards runs to the bottom of the shared frame, its `loop`, and comes round to the top.
function addPassages(edge) {
  const up = edge.source.chain, down = edge.target.chain;
  let split = 0;
  while (split < up.length - 1 && up[split] === down[split]) split++;
  edge.passages = [];
  edge.loop = up[split].order >= down[split].order ? up[split - 1] : null;
  edge.lane = `${edge.source.key} ${edge.skip} ${Boolean(edge.loop)}`;
  const pass = (frame, from, to) => {
    const passage = { edge, frame, from, to, slots: [] };
    frame.passages.push(passage);
    edge.passages.push(passage);
  };
  for (let at = up.length - 1; at > split; at--) pass(up[at - 1], up[at], null);
  pass(up[split - 1], up[split], edge.loop ? null : down[split]);
  if (edge.loop) pass(edge.loop, null, down[split]);
  for (let at = split + 1; at < down.length; at++) pass(down[at - 1], null, down[at]);
}

const least = (items, of) => items.reduce((best, item) => Math.min(best, of(item)), Infinity);
const most = (items, of) => items.reduce((best, item) => Math.max(best, of(item)), -Infinity);

// Place a frame's children and slots, and enlarge the frame to hold them. The contents shift to the
// right until the edges that enter from above pass beside the title.
function arrangeFrame(frame) {
  const rows = frame.rows = assignRows(frame);
  for (const { edge, from, to, slots } of frame.passages) {
    const bundle = `${edge.lane} ${Boolean(from)}`;
    let above = from;
    if (from) from.weight = 1;
    for (let row = from ? from.row + 1 : 0; row < (to ? to.row : rows.length); row++) {
      if (!rows[row].slots.has(bundle)) {
        const slot = { width: 0, height: 0, axis: 0, entry: 0, weight: 0.001, above: new Set(), skips: new Set(), isSkip: edge.skip, row };
        rows[row].slots.set(bundle, slot);
        rows[row].cells.push(slot);
      }
      const slot = rows[row].slots.get(bundle);
      if (above) slot.above.add(above);
      slots.push(above = slot);
    }
    if (above && to) (edge.skip ? to.skips : to.above).add(above);
  }

  const loops = frame.passages.some(passage => passage.edge.loop === frame) ? PADDING : 0;
  Object.assign(frame, { titleWidth: frame.width, header: frame.height });
  let top = frame.header + PADDING / 2 + 2 * loops;
  for (const row of rows) {
    spread(row.cells);
    if (frame.chain.length === 1) confine(row.cells);
    // Edges that go far sideways need room, or they could not be told apart.
    const sideways = cell => most([cell, ...cell.above, ...cell.skips], other => Math.abs(cell.x + cell.axis - other.x - other.axis));
    row.top = top + Math.min(MOST_EXTRA_GAP, most(row.cells, sideways) / 10);
    row.height = most(row.cells, cell => cell.height);
    top = row.top + row.height + ROW_GAP;
  }
  const cells = rows.flatMap(row => row.cells);
  const entering = frame.passages.filter(passage => !passage.from && passage.edge.loop !== frame);
  const entry = least(entering.map(passage => passage.slots[0] ?? passage.to), cell => cell.x + cell.entry);
  const shift = Math.max(PADDING - least(cells, cell => cell.x), frame.titleWidth + PADDING - entry);
  for (const cell of cells) Object.assign(cell, { x: cell.x + shift, y: rows[cell.row].top });
  frame.width = Math.max(frame.titleWidth, most(cells, cell => cell.x + cell.width) + PADDING + loops);
  frame.height = top - ROW_GAP + PADDING + loops;
  Object.assign(frame, { axis: shift, entry: Math.min(frame.width, entry + shift) });
}

// Return a frame's rows. Each child goes below all children that feed it, and a child that nothing
// feeds goes just above its first reader.
function assignRows(frame) {
  for (const child of frame.children) Object.assign(child, { row: 0, above: new Set(), skips: new Set(), isFed: false });
  const inner = frame.passages.filter(passage => passage.from && passage.to);
  for (const passage of frame.passages) if (passage.to) passage.to.isFed = true;
  inner.sort((a, b) => a.to.order - b.to.order);
  for (const { from, to } of inner) to.row = Math.max(to.row, from.row + 1);
  const latest = new Map();
  for (const { from, to } of inner) latest.set(from, Math.min(latest.get(from) ?? Infinity, to.row - 1));
  for (const [box, row] of latest) if (!box.isFed) box.row = row;
  const rows = [];
  let level = -1, width = 0;
  for (const child of [...frame.children].sort((a, b) => a.row - b.row)) {
    width += child.width + GAP;
    if (child.row !== level || width > WIDEST_ROW) {
      [level, width] = [child.row, child.width];
      rows.push({ cells: [], slots: new Map() });
    }
    child.row = rows.length - 1;
    rows.at(-1).cells.push(child);
  }
  return rows;
}

// Set the `x` of a row's cells. Each wants to stand below the cells that feed it. Neighbours that
// would overlap join into a run, which moves to the weighted mean of the places that they want.
function spread(cells) {
  for (const cell of cells) {
    const boxes = [...cell.above].filter(other => other.height && cell.height);
    const guides = boxes.length ? boxes : [...cell.above];
    cell.wanted = guides.reduce((sum, other) => sum + other.x + other.axis, 0) / (guides.length || 1);
  }
  cells.sort((a, b) => Boolean(a.isSkip) - Boolean(b.isSkip) || a.wanted - b.wanted);
  const gap = (a, b) => (a.height && b.height ? GAP : LANE), runs = [];
  for (const cell of cells) {
    let run = { cells: [cell], width: cell.width, weight: cell.weight, left: cell.wanted - cell.axis };
    for (let last; (last = runs.at(-1));) {
      const offset = last.width + gap(last.cells.at(-1), run.cells[0]), weight = last.weight + run.weight;
      if (last.left + offset <= run.left) break;
      const left = (last.left * last.weight + (run.left - offset) * run.weight) / weight;
      run = { cells: runs.pop().cells.concat(run.cells), width: offset + run.width, weight, left };
    }
    runs.push(run);
  }
  for (let { cells: members, left } of runs) {
    members.forEach((cell, at) => {
      cell.x = left;
      left += cell.width + gap(cell, members[at + 1] ?? cell);
    });
  }
}

// Push a row's cells back towards x = 0 if they have drifted out of the window but would fit in it.
function confine(cells) {
  const half = 0.57 * WIDEST_ROW;
  if (cells.reduce((sum, cell) => sum + cell.width + LANE, 0) > 2 * half) return;
  cells.reduceRight((bound, cell) => (cell.x = Math.min(cell.x, bound - cell.width)) - LANE, half);
  cells.reduce((bound, cell) => (cell.x = Math.max(cell.x, bound)) + cell.width + LANE, -half);
}

// Return the split of the root's rows into columns that fills the window best. If even that is too
// small to read, return one column, which is easier to scroll through.
function bestColumns(root, zoomFor, canWrap) {
  const crossing = root.rows.map(() => new Set());  // The edges' lanes that enter each row from above.
  for (const { edge, from, to } of root.passages) {
    for (let row = from?.row + 1; row <= to?.row; row++) crossing[row].add(edge.lane);
  }
  const choices = Array.from({ length: canWrap ? MOST_COLUMNS : 1 }, (_, count) => inColumns(root, crossing, count + 1));
  const worth = each => Math.min(1, zoomFor(each.width, each.height)) * 0.96 ** each.starts.length;
  const best = choices.reduce((a, b) => (worth(b) > worth(a) ? b : a));
  return zoomFor(best.width, best.height) > 0.6 ? best : choices[0];
}

// Return a split into at most `count` columns of about equal height, cut where few edges cross. Those
// edges run up in lanes between the columns. `starts` has each column's first row.
function inColumns({ rows, height }, crossing, count) {
  const starts = [0];
  for (let column = 1; column < count && starts.at(-1) + 1 < rows.length; column++) {
    const cost = row => Math.abs(rows[row].top - height * column / count) + 40 * crossing[row].size;
    let best = starts.at(-1) + 1;
    for (let row = best; row < rows.length; row++) if (cost(row) < cost(best)) best = row;
    starts.push(best);
  }
  const lanes = starts.map(row => [...crossing[row]]), top = (most(lanes, each => each.length) + 1) * LANE;
  const columns = { starts, lanes, top, shifts: [], rights: [], bottoms: [], width: 0, height: 0 };
  starts.forEach((start, column) => {
    const own = rows.slice(start, starts[column + 1]), cells = own.flatMap(row => row.cells);
    const left = least(cells, cell => cell.x) - PADDING, leaving = lanes[column + 1]?.length ?? 0;
    columns.shifts.push([columns.width - left, top - own[0].top]);
    columns.rights.push(columns.width + most(cells, cell => cell.x + cell.width) - left + GAP);
    columns.bottoms.push(own.at(-1).top + own.at(-1).height + top - own[0].top);
    columns.width = columns.rights.at(-1) + leaving * LANE;
    columns.height = Math.max(columns.height, columns.bottoms.at(-1) + (leaving + 1) * LANE);
  });
  return columns;
}

// Shift a row, and turn the positions inside its frames into positions in the whole drawing.
function moveRow(row, right, down) {
  row.top += down;
  for (const cell of row.cells) {
    cell.x += right;
    cell.y += down;
    for (const inner of cell.rows ?? []) moveRow(inner, cell.x, cell.y);
  }
}

// Set an edge's `path`: vertical stretches, with a curve from the end of each to the start of the next.
function route(edge, root, columns) {
  const { source, target } = edge, bottom = source.y + source.height;
  const stretches = [{ x: source.x + source.width / 2, from: bottom, to: bottom }];
  let top = null;  // Where the next stretch begins, if that is above its own cell.
  const descend = (x, from, to) => { stretches.push({ x, from: top ?? from, to }); top = null; };
  const turnUp = (x, from, to) => { stretches.at(-1).to = from; stretches.push({ x, from, to }); top = to; };
  for (const { frame, from, to, slots } of edge.passages) {
    const { rows } = frame;
    if (from) {
      stretches.at(-1).to = rows[from.row].top + rows[from.row].height;
    } else if (edge.loop === frame) {
      const side = most(rows.flatMap(row => row.cells), cell => cell.x + cell.width) + PADDING;
      turnUp(side, stretches.at(-1).to + PADDING, rows[0].top - 1.5 * PADDING);
    }
    for (const cell of to ? [...slots, to] : slots) {
      const column = frame === root ? columns.starts.indexOf(cell.row) : 0;
      if (column > 0) {
        const lane = columns.lanes[column].indexOf(edge.lane), offset = (lane + 1) * LANE;
        turnUp(columns.rights[column - 1] + lane * LANE, columns.bottoms[column - 1] + offset, columns.top - offset - 4);
      }
      if (cell.height) top ??= cell.y; else descend(cell.x, cell.y, cell.y + rows[cell.row].height);
    }
  }
  descend(target.x + target.width / 2, target.y, target.y);
  edge.path = stretches.map(({ x, from }, at) => {
    const last = stretches[at - 1];
    if (!last) return `M${x} ${from}`;
    if (Math.abs(x - last.x) < 0.5) return "";
    const middle = (last.to + from) / 2;
    return `V${last.to}C${last.x} ${middle} ${x} ${middle} ${x} ${from}`;
  }).join("") + `V${target.y}`;
}
