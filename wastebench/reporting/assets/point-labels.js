// Labels the points of a scatter plot without overlaps.

import {createSvgElement} from "page/dom.js";

const FONT_SIZE = 12;
const GAP = 7;
const context = new OffscreenCanvas(1, 1).getContext("2d");
context.font = `${FONT_SIZE}px system-ui, sans-serif`;

const createBox = (left, top, width, height) => ({left, top, right: left + width, bottom: top + height});
const intersects = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
const contains = (a, b) => a.left <= b.left && b.right <= a.right && a.top <= b.top && b.bottom <= a.bottom;

// Labels each of `labelled` in turn at its first free corner, or not at all. No label covers any of `points`.
export function drawPointLabels(labelled, points, area) {
  const occupied = points.map(({x, y, radius}) => createBox(x - radius, y - radius, 2 * radius, 2 * radius));
  return labelled.map(({x, y, entry, kind}) => {
    const {width} = context.measureText(entry.label);
    const box = [y - GAP - FONT_SIZE, y + GAP]
      .flatMap(top => [x - width, x - width / 2, x + GAP].map(left => createBox(left, top, width, FONT_SIZE)))
      .find(candidate => contains(area, candidate) && !occupied.some(other => intersects(candidate, other)));
    if (!box) return null;
    occupied.push(createBox(box.left - GAP, box.top - 2, width + 2 * GAP, FONT_SIZE + 4));
    return createSvgElement(
      "text",
      {x: box.left, y: box.bottom - 2, class: `label ${kind}`, "aria-hidden": "true"},
      entry.label,
    );
  });
}
