// Hit-testing and the tooltip of a scatter plot.

import {createElement} from "page/dom.js";

const MAX_HIT_DISTANCE = 24;
const MAX_LISTED_OVERLAPS = 4;

const measureDistance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

// Returns the point nearest to `position`, unless a local one covers it. Of coincident points, the topmost wins.
function findPoint(points, position) {
  const hits = points
    .filter(point => measureDistance(point, position) <= MAX_HIT_DISTANCE)
    .toReversed()
    .toSorted((a, b) => measureDistance(a, position) - measureDistance(b, position));
  return hits.find(point => point.entry.isLocal && measureDistance(point, position) <= point.radius) ?? hits[0];
}

function describePoint(point, points) {
  const formatName = ({entry}) => (entry.isLocal ? `${entry.label} (yours)` : entry.label);
  const overlaps = points
    .filter(other => other !== point && measureDistance(other, point) < point.radius)
    .map(formatName);
  if (overlaps.length > MAX_LISTED_OVERLAPS) {
    overlaps.splice(MAX_LISTED_OVERLAPS, Infinity, `${overlaps.length - MAX_LISTED_OVERLAPS} more`);
  }
  const overlapLine = overlaps.length ? [createElement("small", {}, `Overlaps ${overlaps.join(", ")}`)] : [];
  return [createElement("b", {}, formatName(point)), point.text, ...overlapLine];
}

// Makes `points`, which are in drawing order, respond to the pointer and to focus. Returns their tooltip.
export function addPointInteraction(svg, points) {
  const tooltip = createElement("div", {role: "tooltip", hidden: true});

  function highlightPoint(point) {
    for (const other of points) other.link.classList.toggle("highlighted", other === point);
    tooltip.hidden = !point;
    svg.style.cursor = point ? "pointer" : "";
    if (!point) return;
    tooltip.replaceChildren(...describePoint(point, points));
    const left = Math.min(point.x - tooltip.offsetWidth / 2, svg.clientWidth - tooltip.offsetWidth);
    tooltip.style.translate = `${Math.max(0, left)}px ${point.y + 14}px`;
  }

  function findEventPoint({clientX, clientY}) {
    const {x, y} = svg.getBoundingClientRect();
    return findPoint(points, {x: clientX - x, y: clientY - y});
  }

  svg.onpointermove = event => highlightPoint(findEventPoint(event));
  svg.onpointerleave = () => highlightPoint(null);
  svg.onclick = event => {
    const point = !event.target.closest("a") && findEventPoint(event); // a link gets only keyboard events
    if (point) location.assign(point.link.getAttribute("href"));
  };
  for (const point of points) {
    point.link.onfocus = () => highlightPoint(point);
    point.link.onblur = () => highlightPoint(null);
  }
  return tooltip;
}
