// The view of one test set: its description, filters, ranking and plots.

import {createCostPlot} from "page/cost-plot.js";
import {createElement, createSimpleTable, formatCodeSpans} from "page/dom.js";
import {createFilters} from "page/filters.js";
import {createLineChart} from "page/line-chart.js";
import {createRankingTable} from "page/ranking-table.js";

function createPublishedResults(rows) {
  const table = createSimpleTable(
    "Published results",
    ["Paper", "System", "Accuracy", "How it differs"],
    rows,
    "prose",
  );
  return createElement("section", {}, createElement("h2", {}, "Published, and not ranked"), table);
}

export function createTestSetView(ranking) {
  const filters = createFilters(ranking.entries);
  const table = createRankingTable(ranking);
  const seriesKeys = [...new Set(ranking.charts.flatMap(chart => chart.series.map(series => series.key)))];
  const plots = ranking.charts.map(chart => createLineChart(chart, seriesKeys));
  if (ranking.panels.length) plots.unshift(createCostPlot(ranking));
  const element = createElement(
    "article",
    {},
    createElement("h1", {}, ranking.title),
    ranking.description && createElement("p", {class: "lead"}, formatCodeSpans(ranking.description)),
    createElement(
      "p",
      {class: "note"},
      ranking.size,
      ranking.cardUrl && [" ", createElement("a", {href: ranking.cardUrl}, "Dataset card")],
    ),
    ranking.warnings.map(text => createElement("p", {class: "warning"}, createElement("b", {}, "Warning: "), text)),
    filters.element,
    table.element,
    document.getElementById("table-legend").content.cloneNode(true),
    plots.map(plot => plot.element),
    ranking.publishedResults.length > 0 && createPublishedResults(ranking.publishedResults),
  );
  return {element, update: state => [filters, table, ...plots].forEach(component => component.update(state))};
}
