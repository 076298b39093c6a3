// The sortable table of one test set's entries.

import {createElement, createHeaderCell, createTable} from "page/dom.js";
import {findUnmeasuredCosts, passesFilters} from "page/filters.js";
import {formatEntryUrl, updateState} from "page/state.js";
import {parseQuantity} from "page/units.js";

const SECTIONS = {
  "Your entries": entry => entry.isLocal,
  "Verified by the maintainers": entry => entry.isTrusted && !entry.isLocal,
  "Not verified, and ranked separately": entry => !entry.isTrusted,
};

// `state.sort` is a column's title, after "-" if the order is descending.
function parseOrder({sort = ""}, titles) {
  const column = sort.replace(/^-/, "");
  return titles.includes(column) ? {column, sign: column === sort ? 1 : -1} : {column: "#", sign: 1};
}

// Blank cells come last in either direction, and ties stay in order of rank.
function sortEntries(entries, {column, sign}) {
  if (column === "Entry")
    return entries.toSorted((a, b) => sign * a.label.localeCompare(b.label, "en", {numeric: true}));
  const getValue = entry => (column === "#" ? entry.rank : parseQuantity(entry.cells[column]));
  return entries.toSorted((a, b) => isNaN(getValue(a)) - isNaN(getValue(b)) || sign * (getValue(a) - getValue(b)));
}

// Returns a letter for each processor behind the table's times.
function assignHardwareLetters(entries) {
  const names = new Set(entries.flatMap(entry => Object.values(entry.hardware)));
  return new Map([...names].map((name, index) => [name, index < 26 ? (index + 10).toString(36) : `${index + 1}`]));
}

function createRow(entry, {columns, deviationColumns, hardwareLetters}, state) {
  const createCell = column => {
    const hardware = entry.hardware[column];
    const footnote = hardware && createElement("sup", {title: hardware}, hardwareLetters.get(hardware));
    const [value, deviation] = entry.cells[column].split(/(?= ±)/);
    const content = value || createElement("span", {title: "Not measured"}, "–");
    return createElement(
      "td",
      {},
      content,
      deviationColumns.includes(column) && createElement("small", {}, deviation),
      footnote,
    );
  };
  return createElement(
    "tr",
    {class: entry.isLocal && "local"},
    createElement("td", {}, entry.rank, entry.isTiedWithBest && " ≈"),
    createHeaderCell(
      "row",
      createElement("a", {href: formatEntryUrl(entry.key)}, entry.label),
      !entry.isTrusted && " ?",
      findUnmeasuredCosts(entry, state).map(name => createElement("span", {class: "badge"}, `${name} not measured`)),
    ),
    columns.map(createCell),
  );
}

export function createRankingTable({title, entries, columns, costColumns}) {
  const deviationColumns = columns.filter(column => entries.some(entry => entry.cells[column].includes("±")));
  const titles = ["#", "Entry", ...columns];
  const hardwareLetters = assignHardwareLetters(entries);
  let order;
  const headers = titles.map(column => {
    const defaultSign = ["#", "Entry", ...costColumns].includes(column) ? 1 : -1;
    const onclick = () => {
      const sign = column === order.column ? -order.sign : defaultSign;
      updateState({sort: sign < 0 ? `-${column}` : column});
    };
    return createHeaderCell("col", createElement("button", {onclick}, column));
  });
  const bodies = Object.keys(SECTIONS).map(() => createElement("tbody"));
  const footnotes = [...hardwareLetters].map(([name, letter]) => [" ", createElement("sup", {}, letter), `${name}.`]);

  function update(state) {
    order = parseOrder(state, titles);
    for (const [index, header] of headers.entries()) {
      header.ariaSort = titles[index] === order.column ? (order.sign > 0 ? "ascending" : "descending") : null;
    }
    const visible = sortEntries(
      entries.filter(entry => passesFilters(entry, state)),
      order,
    );
    for (const [index, [heading, isMember]] of Object.entries(SECTIONS).entries()) {
      const rows = visible
        .filter(isMember)
        .map(entry => createRow(entry, {columns, deviationColumns, hardwareLetters}, state));
      const cell = createElement("td", {colspan: titles.length}, createElement("span", {}, heading));
      bodies[index].replaceChildren(...(rows.length ? [createElement("tr", {class: "heading"}, cell), ...rows] : []));
    }
  }

  const table = createTable({label: title, class: "ranking"}, headers, bodies);
  const note = footnotes.length > 0 && createElement("p", {class: "note"}, "Timed on:", footnotes);
  return {element: createElement("div", {}, table, note), update};
}
