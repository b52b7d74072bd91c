// Whether each element that a selector finds lies in the window.
window.inWindow = selector => {
  const sight = canvas.getBoundingClientRect();
  return [...document.querySelectorAll(selector)].map(each => each.getBoundingClientRect()).map(box =>
    box.right > sight.left && box.left < sight.right && box.bottom > sight.top && box.top < sight.bottom);
};

// By the browser's own geometry: the tiles and titles that an edge runs through, and the tiles that overlap.
window.crossedBoxes = () => {
  const boxOf = each => {
    const { x, y, width, height } = each.getBBox(), { e, f } = each.closest("[data-name]").transform.baseVal[0].matrix;
    return { name: each.closest("[data-name]").dataset.name, left: e + x + 1, top: f + y + 1, right: e + x + width - 1, bottom: f + y + height - 1 };
  };
  const boxes = [...document.querySelectorAll(".tile > rect, .title text")].map(boxOf), crossed = new Set();
  for (const edge of document.querySelectorAll(".edge")) {
    for (let at = 0, length = edge.getTotalLength(); at < length; at += 6) {
      const { x, y } = edge.getPointAtLength(at);
      for (const box of boxes) if (box.left < x && x < box.right && box.top < y && y < box.bottom) crossed.add(box.name);
    }
  }
  const tiles = [...document.querySelectorAll(".tile > rect")].map(boxOf);
  for (const a of tiles) for (const b of tiles) if (a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom) crossed.add(a.name);
  return [...crossed];
};

window.middlesOf = selector => [...document.querySelectorAll(selector)]
  .map(edge => edge.getPointAtLength(edge.getTotalLength() / 2).matrixTransform(edge.getScreenCTM()))
  .map(({ x, y }) => [x, y]);

window.sizeOfNames = () => {
  const name = document.querySelector(".tile text");
  return name.getScreenCTM().a * parseFloat(getComputedStyle(name).fontSize);
};

window.namesOf = selector => [...document.querySelectorAll(selector)].map(each => each.dataset.name);

// Where a box's top left corner is in the window, or null if the box is not drawn.
window.cornerOf = name => {
  const box = document.querySelector(`:is(.tile, .frame)[data-name="${name}"]`);
  return box && [box.getScreenCTM().e, box.getScreenCTM().f];
};

// Turn the wheel until a tile is in the middle of the window.
window.scrollToTile = name => {
  const tile = document.querySelector(`.tile[data-name="${name}"] > rect`).getBoundingClientRect(), sight = canvas.getBoundingClientRect();
  const [deltaX, deltaY] = [tile.x + tile.width / 2 - sight.x - sight.width / 2, tile.y + tile.height / 2 - sight.y - sight.height / 2];
  canvas.dispatchEvent(new WheelEvent("wheel", { deltaX, deltaY, cancelable: true }));
  return new Promise(done => setTimeout(done, 300));  // The address follows once the wheel rests.
};

window.clickEdge = (from, to) => {
  const title = [...document.querySelectorAll(".reach title")].find(each => each.textContent === `${from} → ${to}`);
  title.parentElement.dispatchEvent(new MouseEvent("click", { bubbles: true }));
};

// The panel's lists of links, by their headings.
window.listedLinks = () => Object.fromEntries([...document.querySelectorAll("#details dd:has(button)")]
  .map(list => [list.previousSibling.textContent, [...list.children].map(link => link.textContent)]));

window.errors = [];
addEventListener("error", event => errors.push(event.message));
