// Builds elements. Strings become text nodes, so no name is ever parsed as HTML.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

// A function in `attributes` is an event handler. A null or false attribute or child is omitted.
export const createElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvgElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const createHeaderCell = (scope, ...children) => createElement("th", {scope}, children);

// Returns a table that scrolls horizontally. The attributes of `options` other than `label` go to the table.
export function createTable({label, ...attributes}, headers, ...bodies) {
  const head = createElement("thead", {}, createElement("tr", {}, headers));
  const table = createElement("table", attributes, head, bodies);
  return createElement("div", {class: "scrollable", role: "region", "aria-label": label, tabindex: 0}, table);
}

// `rows` holds each row's header and then its cells.
export function createSimpleTable(label, titles, rows, className) {
  const body = rows.map(([header, ...cells]) =>
    createElement(
      "tr",
      {},
      createHeaderCell("row", header),
      cells.map(cell => createElement("td", {}, cell)),
    ),
  );
  const headers = titles.map(title => createHeaderCell("col", title));
  return createTable({label, class: className}, headers, createElement("tbody", {}, body));
}

// Returns the nodes of `text`, with its `code spans` as <code>.
export const formatCodeSpans = text =>
  text.split("`").map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
