// A preview image with a box and a tag for each face. Tags never overlap or leave the image.

import { createElement } from "./dom.js";

function intersects(a, b) {
  return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
}

function clamp(value, min, max) {
  return Math.max(min, Math.min(value, max));
}

// Return the positions adjacent to `box` in order of preference, shifted to lie within `bounds`.
function listTagPositions(box, { width, height }, bounds) {
  const corners = [
    [box.left, box.top - height],
    [box.left, box.bottom],
    [box.right - width, box.top - height],
    [box.right - width, box.bottom],
  ];
  return corners
    .map(([x, y]) => ({ left: clamp(x, 0, bounds.width - width), top: y }))
    .filter(({ top }) => top >= 0 && top + height <= bounds.height)
    .map(({ left, top }) => ({ left, top, right: left + width, bottom: top + height }));
}

// Return a position inside `box`, if the tag would leave most of the face visible.
function listInnerPositions(box, { width, height }) {
  if (box.right - box.left < width || box.bottom - box.top < 3 * height) return [];
  return [{ left: box.left, top: box.top, right: box.left + width, bottom: box.top + height }];
}

export class Figure {
  element = createElement("div", "figure");
  faces = [];
  #fullSize;

  // `formatTag(prediction, number)` returns the text of a face's tag.
  constructor(name, preview, predictions, formatTag) {
    const [width, height] = (this.#fullSize = preview.full_size);
    const image = Object.assign(new Image(), { src: preview.data_url, alt: name });
    this.element.style.aspectRatio = `${width} / ${height}`;
    this.element.append(image);
    for (const [index, prediction] of predictions.entries()) {
      if (!prediction.box) continue;
      const [x1, y1, x2, y2] = prediction.box;
      const box = createElement("div", `box ${prediction.status}`);
      const tag = createElement("bdi", `tag ${prediction.status}`, formatTag(prediction, index + 1));
      box.title = `${index + 1} ${prediction.label ?? "unknown"}`;
      Object.assign(box.style, {
        left: `${(100 * x1) / width}%`,
        top: `${(100 * y1) / height}%`,
        width: `${(100 * (x2 - x1)) / width}%`,
        height: `${(100 * (y2 - y1)) / height}%`,
      });
      this.faces.push({ index, box, tag, coordinates: prediction.box });
      this.element.append(box, tag);
    }
  }

  // Position the tags for the current size, and return how many are hidden for lack of space.
  layOutTags() {
    const bounds = this.element.getBoundingClientRect();
    const scale = bounds.width / this.#fullSize[0];
    const boxes = this.faces.map(({ coordinates }) => {
      const [left, top, right, bottom] = coordinates.map((value) => value * scale);
      return { left, top, right, bottom };
    });
    const sizes = this.faces.map(({ tag }) => tag.getBoundingClientRect());
    const placedTags = [];
    for (const [index, { tag }] of this.faces.entries()) {
      const [box, size] = [boxes[index], sizes[index]];
      const obstacles = [...placedTags, ...boxes.filter((other) => other !== box)];
      const outerPositions = listTagPositions(box, size, bounds);
      const innerPositions = listInnerPositions(box, size);
      const position =
        outerPositions.find((outer) => !obstacles.some((other) => intersects(outer, other))) ??
        innerPositions.find((inner) => !placedTags.some((other) => intersects(inner, other)));
      Object.assign(tag.style, {
        visibility: position ? "visible" : "hidden",
        left: `${position?.left ?? 0}px`,
        top: `${position?.top ?? 0}px`,
      });
      if (position) placedTags.push(position);
    }
    return this.faces.length - placedTags.length;
  }
}
