// Plots macro F1 against a cost, for the entries that pass the filters.

import {createLegendItem, createResponsivePlot, drawAxes, fitLogAxis, fitScoreAxis, getPlotArea} from "page/axes.js";
import {createElement, createSvgElement} from "page/dom.js";
import {passesFilters} from "page/filters.js";
import {addPointInteraction} from "page/point-interaction.js";
import {drawPointLabels} from "page/point-labels.js";
import {formatEntryUrl, updateState} from "page/state.js";
import {SIZE_UNITS, TIME_UNITS, formatQuantity} from "page/units.js";

const HEIGHT = 400;
// In drawing order: a later kind covers an earlier one.
const POINT_KINDS = {
  unverified: {radius: 4.5, title: "Not verified"},
  dominated: {radius: 4.5, title: "Outscored at no higher cost"},
  optimal: {radius: 5, title: "On the Pareto frontier"},
  local: {radius: 6.5, title: "Your entries"},
};

// Returns the points of `panel` that pass the filters, by rising cost. pareto.py decides what dominates what.
function selectPoints(panel, entries, state) {
  const isVisible = entries.map(entry => passesFilters(entry, state));
  return panel.points
    .filter(point => isVisible[point.entryIndex])
    .map(point => {
      const entry = entries[point.entryIndex];
      const isOptimal = entry.isTrusted && !point.dominators.some(index => isVisible[index]);
      const kind = entry.isLocal ? "local" : isOptimal ? "optimal" : entry.isTrusted ? "dominated" : "unverified";
      const text = `Macro F1 ${entry.cells["Macro F1"]} · ${point.costText}`;
      return {...point, entry, isOptimal, kind, radius: POINT_KINDS[kind].radius, text};
    })
    .toSorted((a, b) => a.cost - b.cost);
}

function drawPoint({x, y, radius, kind, entry, text}) {
  const attributes = {href: formatEntryUrl(entry.key), "aria-label": `${entry.label}: ${text}`};
  return createSvgElement(
    "a",
    attributes,
    createSvgElement("circle", {cx: x, cy: y, r: radius, class: `point ${kind}`}),
  );
}

function drawPanel(panel, selected, width) {
  const area = getPlotArea(width, HEIGHT);
  const units = panel.column === "Size" ? SIZE_UNITS : TIME_UNITS;
  const xAxis = fitLogAxis(
    `${panel.column}, log scale`,
    selected.map(point => point.cost),
    cost => formatQuantity(cost, units),
    area,
  );
  const yAxis = fitScoreAxis(
    selected.map(point => point.score),
    area,
  );
  const points = selected.map(point => ({...point, x: xAxis.scale(point.cost), y: yAxis.scale(point.score)}));
  const frontier = points.filter(point => point.isOptimal);
  const steps = frontier.map(({x, y}, index) => (index ? `H${x}V${y}` : `M${x},${y}`)).join("");
  const layered = Object.keys(POINT_KINDS).flatMap(kind => points.filter(point => point.kind === kind));
  for (const point of layered) point.link = drawPoint(point);
  const labelled = layered.filter(point => point.isOptimal || point.entry.isLocal);
  const svg = createSvgElement(
    "svg",
    {width, height: HEIGHT, role: "group", "aria-label": `Macro F1 against ${panel.title}`},
    drawAxes(xAxis, yAxis, area),
    steps && createSvgElement("path", {class: "frontier", d: `${steps}H${area.right}`}),
    drawPointLabels(
      labelled.toSorted((a, b) => b.entry.isLocal - a.entry.isLocal || b.score - a.score),
      points,
      area,
    ),
    layered.map(point => point.link),
  );
  return [svg, addPointInteraction(svg, layered)];
}

function createFigure(panel, entries, state) {
  const points = selectPoints(panel, entries, state);
  if (!points.length) return [createElement("p", {class: "note"}, "No entry that passes the filters has this cost.")];
  const legend = Object.entries(POINT_KINDS)
    .filter(([kind]) => points.some(point => point.kind === kind))
    .map(([kind, {radius, title}]) =>
      createLegendItem(createSvgElement("circle", {r: radius, class: `point ${kind}`}), title),
    );
  const baselines = Object.entries(panel.baselines).map(([label, score]) => `${label} (${score.toFixed(1)})`);
  const omittedCount =
    entries.filter(entry => passesFilters(entry, state) && !Object.hasOwn(panel.baselines, entry.label)).length -
    points.length;
  return [
    createElement("ul", {class: "legend"}, legend.toReversed()),
    createResponsivePlot(HEIGHT, width => drawPanel(panel, points, width)),
    createElement(
      "figcaption",
      {},
      `Macro F1 against ${panel.title}. The line is the Pareto frontier of the entries that pass the filters.`,
      baselines.length > 0 && ` Baselines, not plotted: ${baselines.join(", ")}.`,
      omittedCount > 0 && ` No comparable measurement: ${omittedCount} of the table's entries.`,
    ),
  ];
}

export function createCostPlot({panels, entries}) {
  const figure = createElement("figure", {class: "card cost-plot"});
  const buttons = panels.map(({column}) =>
    createElement("button", {onclick: () => updateState({cost: column})}, column),
  );

  function update(state) {
    const panel = panels.find(({column}) => column === state.cost) ?? panels[0];
    for (const [index, button] of buttons.entries()) button.ariaPressed = panels[index] === panel;
    figure.replaceChildren(...createFigure(panel, entries, state));
  }

  const selector = createElement("div", {class: "segmented", role: "group", "aria-label": "Cost"}, buttons);
  const header = createElement("header", {}, createElement("h2", {}, "Score against cost"), selector);
  return {element: createElement("section", {}, header, figure), update};
}
