// Saving what the window shows as an SVG file that other programs can read.

const TITLE_HEIGHT = 32, KEY_HEIGHT = 36;
const STROKE = ["fill", "stroke", "stroke-width", "stroke-dasharray"];
const SAVED_STYLES = { text: ["fill", "font-family", "font-size", "font-weight"], rect: STROKE, path: STROKE };
const pixel = document.createElement("canvas").getContext("2d", { willReadFrequently: true });

// Return a colour as `rgba(...)`, since other programs cannot read the browser's `color(...)` notation.
function plainColor(color) {
  if (!color.startsWith("color(")) return color;
  pixel.clearRect(0, 0, 1, 1);
  pixel.fillStyle = color;
  pixel.fillRect(0, 0, 1, 1);
  const [red, green, blue, alpha] = pixel.getImageData(0, 0, 1, 1).data;
  return `rgba(${red},${green},${blue},${alpha / 255})`;
}

// Return a copy of the canvas, with its styles as attributes and without the parts that are out of sight.
function copyOfCanvas() {
  const copy = canvas.cloneNode(true), originals = canvas.querySelectorAll("*"), sight = viewport();
  const isOutOfSight = ({ left, right, top, bottom }) => right < sight.left || left > sight.right || bottom < sight.top || top > sight.bottom;
  copy.querySelectorAll("*").forEach((element, at) => {
    if (!copy.contains(element)) return;
    if (element.matches(".reach, .toggle, .handle > rect")) return element.remove();
    if (element.matches("[data-name], .edge") && isOutOfSight(originals[at].getBoundingClientRect())) return element.remove();
    const style = getComputedStyle(originals[at]);
    for (const name of SAVED_STYLES[element.tagName] ?? []) element.setAttribute(name, plainColor(style.getPropertyValue(name)));
    if (element.classList.contains("edge")) element.setAttribute("marker-end", "url(#tip)");
  });
  return copy;
}

// Return the visible part of the drawing as the text of an SVG file, with the title above and the key below.
function asPicture({ root }) {
  const visible = (start, size, room) => {
    const from = Math.max(0, start - MARGIN);
    return [from, Math.max(1, Math.min(room, start + size * camera.zoom + MARGIN) - from)];
  };
  const [left, width] = visible(camera.x, root.width, viewport().width), [top, height] = visible(camera.y, root.height, viewport().height);
  const picture = document.createElementNS(canvas.namespaceURI, "svg"), { backgroundColor, color, fontFamily } = getComputedStyle(document.body);
  const background = svg(picture, "rect", { fill: backgroundColor });
  svg(picture, "text", { x: MARGIN, y: 21, fill: color, "font-size": 14, "font-weight": 600, "font-family": fontFamily }, data.title);
  svg(picture, "svg", { y: TITLE_HEIGHT, width, height, viewBox: `${left} ${top} ${width} ${height}` }).append(...copyOfCanvas().children);
  let x = MARGIN;
  for (const entry of byId("key").children) {
    const style = getComputedStyle(entry), y = TITLE_HEIGHT + height + 8;
    svg(picture, "rect", { x, y, width: entry.offsetWidth, height: 18, rx: 6, fill: plainColor(style.backgroundColor), stroke: style.borderColor });
    svg(picture, "text", { x: x + 6, y: y + 13, fill: style.color, "font-size": 11, "font-family": fontFamily }, entry.textContent);
    x += entry.offsetWidth + 4;
  }
  ruler.font = `600 14px ${fontFamily}`;
  const size = { width: Math.max(width, x, ruler.measureText(data.title).width + 2 * MARGIN), height: TITLE_HEIGHT + height + KEY_HEIGHT };
  for (const [name, value] of Object.entries(size)) for (const element of [picture, background]) element.setAttribute(name, Math.ceil(value));
  return new XMLSerializer().serializeToString(picture);
}
