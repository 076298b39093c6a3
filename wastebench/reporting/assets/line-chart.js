// Plots learning curves and corruption results: a line per entry, in one or more panels with a shared score axis.

import {
  createLegendItem,
  createLinearScale,
  createResponsivePlot,
  drawAxes,
  fitScoreAxis,
  getPlotArea,
} from "page/axes.js";
import {createElement, createSimpleTable, createSvgElement} from "page/dom.js";
import {passesFilters} from "page/filters.js";

const COLOUR_COUNT = 8; // plots.css defines them
const MARKERS = [
  "M-4,0a4,4 0 1,0 8,0a4,4 0 1,0 -8,0",
  "M-3.5,-3.5h7v7h-7z",
  "M0,-5L4.5,4H-4.5z",
  "M0,-5L5,0L0,5L-5,0z",
  "M0,5L4.5,-4H-4.5z",
];
const PADDING = 14;

const formatName = ({label, isLocal, isTrusted}) => label + (isLocal ? " (yours)" : isTrusted ? "" : " (not verified)");
const getSeriesClass = ({index, isTrusted}) => `series colour-${index % COLOUR_COUNT}${isTrusted ? "" : " unverified"}`;
const drawMarker = ({index}, attributes, ...children) =>
  createSvgElement("path", {class: "marker", d: MARKERS[index % MARKERS.length], ...attributes}, children);

function drawSeries(series, ticks, xScale, yScale) {
  const points = ticks
    .filter(tick => series.scores[tick.column])
    .map(tick => {
      const score = series.scores[tick.column];
      const x = xScale(tick.value);
      return {...tick, score, x, y: yScale(score.mean)};
    });
  const lines = points.slice(1).map(({x, y, isToScale}, index) =>
    createSvgElement("path", {
      class: isToScale ? "line" : "line dotted",
      d: `M${points[index].x},${points[index].y}L${x},${y}`,
    }),
  );
  const markers = points.map(({x, y, column, score}) => [
    createSvgElement("path", {
      class: "line",
      d: `M${x},${yScale(score.mean - score.std)}V${yScale(score.mean + score.std)}`,
    }),
    drawMarker(
      series,
      {transform: `translate(${x},${y})`},
      createSvgElement("title", {}, `${series.label}, ${column}: ${score.text}`),
    ),
  ]);
  return createSvgElement("g", {class: getSeriesClass(series), "data-index": series.index}, lines, markers);
}

function drawPanel({title, ticks}, allSeries, scoreLimits, width, height) {
  const area = getPlotArea(width, height);
  const yAxis = fitScoreAxis(scoreLimits, area);
  const xScale = createLinearScale(
    ticks[0].value,
    ticks.at(-1).value + 1e-9,
    area.left + PADDING,
    area.right - PADDING,
  );
  const xAxis = {title, ticks: ticks.map(({value, text}) => ({position: xScale(value), text}))};
  const lines = allSeries.toReversed().map(series => drawSeries(series, ticks, xScale, yAxis.scale));
  return [
    createSvgElement(
      "svg",
      {width, height, role: "img", "aria-label": `Macro F1 by ${title}`},
      drawAxes(xAxis, yAxis, area),
      lines,
    ),
  ];
}

function createLegend(allSeries, figure) {
  const isolateSeries = index => {
    for (const group of figure.querySelectorAll("[data-index]")) {
      group.classList.toggle("dimmed", index !== null && Number(group.dataset.index) !== index);
    }
  };
  const items = allSeries.map(series => {
    const isolate = () => isolateSeries(series.index);
    const reset = () => isolateSeries(null);
    const attributes = {tabindex: 0, onpointerenter: isolate, onfocus: isolate, onpointerleave: reset, onblur: reset};
    const symbol = createSvgElement(
      "g",
      {class: getSeriesClass(series)},
      createSvgElement("path", {class: "line", d: "M-10,0H10"}),
      drawMarker(series),
    );
    return createLegendItem(symbol, formatName(series), attributes);
  });
  return createElement("ul", {class: "legend"}, items);
}

// An entry's index in `entryKeys` selects its colour and marker, so that they agree between charts.
export function createLineChart(chart, entryKeys) {
  const figure = createElement("figure", {class: "card line-chart"});
  const values = createElement("div");
  const height = chart.panels.length > 1 ? 250 : 360;

  function update(state) {
    const visible = chart.series
      .map(series => ({...series, index: entryKeys.indexOf(series.key)}))
      .filter(series => passesFilters(series, state));
    const rows = visible.map(series => [
      formatName(series),
      ...chart.columns.map(column => series.scores[column]?.text ?? "–"),
    ]);
    values.replaceChildren(createSimpleTable(chart.title, ["Entry", ...chart.columns], rows));
    const plotted = visible.filter(series => !chart.baselines.includes(series.label)); // they would stretch the axis
    if (!plotted.length) {
      figure.replaceChildren(createElement("p", {class: "note"}, "No entry to plot passes the filters."));
      return;
    }
    const scoreLimits = plotted
      .flatMap(series => Object.values(series.scores))
      .flatMap(({mean, std}) => [mean - std, mean + std]);
    const panels = chart.panels.map(panel =>
      createResponsivePlot(height, width => drawPanel(panel, plotted, scoreLimits, width, height)),
    );
    figure.replaceChildren(
      createLegend(plotted, figure),
      createElement("div", {class: "panels"}, panels),
      createElement(
        "figcaption",
        {},
        chart.caption,
        plotted.length < visible.length && " The table adds the baselines.",
      ),
    );
  }

  const details = createElement("details", {}, createElement("summary", {}, "Show as a table"), values);
  return {element: createElement("section", {}, createElement("h2", {}, chart.title), figure, details), update};
}
