// Layered layout of nested boxes. A box has `width` and `height`; a frame also has `children`, in
// execution order, and `header`, the height of its title. Arranging sets each box's `x` and `y`,
// and each edge's SVG `path`.
//
// Each frame is laid out by itself, innermost first. An edge that passes a row of a frame keeps a
// narrow slot in it, shared with the other edges of its bundle, so that it never crosses a box.

const PADDING = 12, ROW_GAP = 22, COLUMN_GAP = 14, SLOT_WIDTH = 2;

function arrange(root, edges) {
  const frames = [];
  (function visit(box, chain) {
    box.chain = [...chain, box];
    if (!box.children) return;
    box.passages = [];
    box.children.forEach((child, order) => { child.order = order; visit(child, box.chain); });
    frames.push(box);
  })(root, []);
  edges.forEach(addPassages);
  frames.forEach(arrangeFrame);
  (function place(box, x, y) {
    box.x = x; box.y = y;
    for (const child of box.children ?? []) place(child, x + child.left, y + child.top);
  })(root, 0, 0);
  edges.forEach(route);
}

// An edge leaves the frames around its source, crosses one, and enters those around its target.
function addPassages(edge) {
  const up = edge.source.chain, down = edge.target.chain;
  let split = 0;
  while (split < up.length - 1 && up[split] === down[split]) split++;
  edge.passages = [];
  edge.isBackward = up[split].order >= down[split].order;
  if (edge.isBackward) return;
  const pass = (frame, from, to) => {
    // Skips all share one slot: a residual stream has thousands.
    const passage = { frame, from, to, bundle: edge.skip ? "skips" : edge.source, slots: [] };
    frame.passages.push(passage);
    edge.passages.push(passage);
  };
  for (let at = up.length - 1; at > split; at--) pass(up[at - 1], up[at], null);
  pass(up[split - 1], up[split], down[split]);
  for (let at = split + 1; at < down.length; at++) pass(down[at - 1], null, down[at]);
}

function arrangeFrame(frame) {
  const rows = assignRows(frame);
  for (const passage of frame.passages) {
    let above = passage.from;
    const end = passage.to ? passage.to.row : rows.length;
    for (let row = above ? above.row + 1 : 0; row < end; row++) {
      if (!rows[row].slots.has(passage.bundle)) {
        const slot = { width: SLOT_WIDTH, above: new Set(), isSkip: passage.bundle === "skips", row };
        rows[row].slots.set(passage.bundle, slot);
        rows[row].cells.push(slot);
      }
      const slot = rows[row].slots.get(passage.bundle);
      if (above && !slot.isSkip) slot.above.add(above);
      else if (above?.isSkip) slot.above.add(above);
      passage.slots.push(above = slot);
    }
    if (above && passage.to && passage.bundle !== "skips") passage.to.above.add(above);
  }

  let top = frame.header + PADDING, low = 0, high = 0;
  for (const row of rows) {
    spread(row.cells);
    row.top = top;
    row.height = Math.max(...row.cells.map(cell => cell.height ?? 0));
    top += row.height + ROW_GAP;
    for (const cell of row.cells) {
      low = Math.min(low, cell.centre - cell.width / 2);
      high = Math.max(high, cell.centre + cell.width / 2);
    }
  }
  frame.rows = rows;
  frame.width = Math.max(frame.width, high - low + 2 * PADDING);
  frame.height = top - ROW_GAP + PADDING;
  const shift = frame.width / 2 - (low + high) / 2;
  for (const row of rows) {
    for (const cell of row.cells) {
      cell.left = cell.centre + shift - cell.width / 2;
      cell.top = row.top;
    }
  }
}

// Each box goes below all that feeds it; one that nothing feeds goes just above its first consumer.
function assignRows(frame) {
  for (const child of frame.children) Object.assign(child, { row: 0, above: new Set(), isFed: false });
  const inner = frame.passages.filter(passage => passage.from && passage.to);
  for (const passage of frame.passages) if (passage.to) passage.to.isFed = true;
  inner.sort((a, b) => a.to.order - b.to.order);
  for (const { from, to } of inner) to.row = Math.max(to.row, from.row + 1);
  const latest = new Map();
  for (const { from, to } of inner) latest.set(from, Math.min(latest.get(from) ?? Infinity, to.row - 1));
  for (const [box, row] of latest) if (!box.isFed) box.row = row;
  const rows = [];
  for (const child of frame.children) (rows[child.row] ??= { cells: [], slots: new Map() }).cells.push(child);
  return Array.from(rows, row => row ?? { cells: [], slots: new Map() });
}

// Put each cell under the middle of what is above it, and push overlapping runs apart evenly.
function spread(cells) {
  const mean = values => values.reduce((sum, value) => sum + value, 0) / values.length;
  for (const cell of cells) {
    const boxes = [...cell.above].filter(other => other.height);
    const guides = cell.height && boxes.length ? boxes : [...cell.above];
    cell.wish = guides.length ? mean(guides.map(other => other.centre)) : 0;
  }
  cells.sort((a, b) => (a.isSkip ?? 0) - (b.isSkip ?? 0) || a.wish - b.wish);
  const runs = [];
  for (const cell of cells) {
    // Slots give way to boxes, so that a chain of boxes stays straight.
    const weight = cell.height ? 1 : 0.001;
    let run = { cells: [cell], width: cell.width, weight, left: cell.wish - cell.width / 2 };
    while (runs.length && runs.at(-1).left + runs.at(-1).width + COLUMN_GAP > run.left) {
      const last = runs.pop(), offset = last.width + COLUMN_GAP, total = last.weight + run.weight;
      const left = (last.left * last.weight + (run.left - offset) * run.weight) / total;
      run = { cells: [...last.cells, ...run.cells], width: offset + run.width, weight: total, left };
    }
    runs.push(run);
  }
  for (let { cells: members, left } of runs) {
    for (const cell of members) {
      cell.centre = left + cell.width / 2;
      left += cell.width + COLUMN_GAP;
    }
  }
}

function route(edge) {
  const { source, target } = edge;
  if (edge.isBackward) {
    const side = Math.max(source.x + source.width, target.x + target.width) + PADDING * 2;
    const [from, to] = [source.y + source.height * 0.7, target.y + target.height * 0.3];
    edge.path = `M${source.x + source.width} ${from}C${side} ${from} ${side} ${to} ${target.x + target.width} ${to}`;
    return;
  }
  const points = [[source.x + source.width / 2, source.y + source.height]];
  for (const { frame, from, slots } of edge.passages) {
    if (from) {
      const row = frame.rows[from.row];
      points.push([points.at(-1)[0], frame.y + row.top + row.height]);
    }
    for (const slot of slots) {
      const row = frame.rows[slot.row], x = frame.x + slot.left + SLOT_WIDTH / 2;
      points.push([x, frame.y + row.top], [x, frame.y + row.top + row.height]);
    }
  }
  points.push([target.x + target.width / 2, target.y]);
  edge.path = points.map(([x, y], at) => {
    if (!at) return `M${x} ${y}`;
    const [fromX, fromY] = points[at - 1];
    if (Math.abs(x - fromX) < 0.5) return points[at + 1]?.[0] === x ? "" : `V${y}`;
    const start = Math.max(fromY, y - 2 * ROW_GAP), middle = (start + y) / 2;
    return `V${start}C${fromX} ${middle} ${x} ${middle} ${x} ${y}`;
  }).join("");
}
