// Scales fitted to data, and the frame, legend and sizing that the plots share.

import {createElement, createSvgElement} from "page/dom.js";

const MARGIN = {top: 12, right: 24, bottom: 46, left: 48};
const MIN_TICK_SPACING = 64;

export const getPlotArea = (width, height) => ({
  left: MARGIN.left,
  right: width - MARGIN.right,
  top: MARGIN.top,
  bottom: height - MARGIN.bottom,
});

const range = (first, last) => Array.from({length: last - first + 1}, (_, index) => first + index);

export const createLinearScale = (low, high, start, end) => value =>
  start + ((value - low) / (high - low)) * (end - start);

// Returns the vertical axis for `scores`, in percent. Its limits are the nearest round values beyond them.
export function fitScoreAxis(scores, {top, bottom}) {
  const min = Math.min(...scores);
  const max = Math.max(...scores);
  const step = [0.5, 1, 2, 5, 10].find(candidate => max - min <= 8 * candidate) ?? 20;
  const first = Math.max(0, Math.ceil(min / step) - 1);
  const last = Math.min(100 / step, Math.floor(max / step) + 1);
  const scale = createLinearScale(first * step, last * step, bottom, top);
  const ticks = range(first, last).map(index => ({position: scale(index * step), text: `${index * step}`}));
  return {title: "Macro F1, %", scale, ticks};
}

// Returns a logarithmic horizontal axis for `values`, with the densest round ticks that fit.
export function fitLogAxis(title, values, formatTick, {left, right}) {
  const min = Math.log10(Math.min(...values));
  const max = Math.log10(Math.max(...values));
  const padding = Math.max(0.05 * (max - min), (1 - (max - min)) / 2);
  const linearScale = createLinearScale(min - padding, max + padding, left, right);
  const scale = value => linearScale(Math.log10(value));
  const decadeWidth = scale(10) - scale(1);
  const stride = Math.ceil(MIN_TICK_SPACING / decadeWidth);
  const mantissas = [
    [1, 2, 5],
    [1, 3],
  ].find(([, next]) => decadeWidth * Math.log10(next) >= MIN_TICK_SPACING) ?? [1];
  const ticks = range(Math.floor(min - padding), Math.ceil(max + padding))
    .filter(power => power % stride === 0)
    .flatMap(power => mantissas.map(mantissa => Number(`${mantissa}e${power}`)))
    .map(value => ({position: scale(value), text: formatTick(value)}))
    .filter(({position}) => position >= left && position <= right);
  return {title, scale, ticks};
}

export function drawAxes(xAxis, yAxis, {left, right, top, bottom}) {
  const drawText = (x, y, anchor, text, attributes) =>
    createSvgElement("text", {x, y, "text-anchor": anchor, ...attributes}, text);
  const xTicks = xAxis.ticks.map(({position, text}) => [
    createSvgElement("path", {d: `M${position},${top}V${bottom}`}),
    drawText(position, bottom + 17, "middle", text),
  ]);
  const yTicks = yAxis.ticks.map(({position, text}) => [
    createSvgElement("path", {d: `M${left},${position}H${right}`}),
    drawText(left - 7, position + 4, "end", text, {class: "y-tick"}),
  ]);
  return createSvgElement(
    "g",
    {class: "axes", "aria-hidden": "true"},
    xTicks,
    yTicks,
    drawText((left + right) / 2, bottom + 38, "middle", xAxis.title),
    drawText(-(top + bottom) / 2, 12, "middle", yAxis.title, {transform: "rotate(-90)"}),
  );
}

// Returns a container whose content is `draw(width)`. It is redrawn at each new width, so text keeps its size.
export function createResponsivePlot(height, draw) {
  const element = createElement("div", {class: "plot"});
  element.style.height = `${height}px`;
  new ResizeObserver(
    ([{contentRect}]) => contentRect.width && element.replaceChildren(...draw(contentRect.width)),
  ).observe(element);
  return element;
}

export const createLegendItem = (symbol, text, attributes = {}) =>
  createElement(
    "li",
    attributes,
    createSvgElement("svg", {viewBox: "-10 -7 20 14", "aria-hidden": "true"}, symbol),
    text,
  );
