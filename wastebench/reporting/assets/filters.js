// The filter form, and the entries that pass it.

import {createElement} from "page/dom.js";
import {FILTER_NAMES, formatUrl, updateState} from "page/state.js";
import {parseQuantity} from "page/units.js";

const BUDGET_UNITS = {size: "MB", latency: "ms"};

// Returns the limit of each budget that `state` sets, in bytes or seconds.
const parseBudgets = state =>
  Object.entries(BUDGET_UNITS)
    .map(([name, unit]) => [name, parseQuantity(`${state[name]} ${unit}`)])
    .filter(([, limit]) => !Number.isNaN(limit));

export const findUnmeasuredCosts = (entry, state) =>
  parseBudgets(state)
    .map(([name]) => name)
    .filter(name => !entry.budgetCosts[name]);

// A budget is compared with the displayed cost, and never excludes an entry whose cost is unmeasured.
export const passesFilters = (entry, state) =>
  (entry.isTrusted || !state.verified) &&
  entry.label.toLowerCase().includes((state.search ?? "").trim().toLowerCase()) &&
  !parseBudgets(state).some(([name, limit]) => parseQuantity(entry.budgetCosts[name]) > limit);

function describeSelection(entries, state) {
  if (!FILTER_NAMES.some(name => state[name])) return [];
  const visible = entries.filter(entry => passesFilters(entry, state));
  const unmeasuredCount = visible.filter(entry => findUnmeasuredCosts(entry, state).length).length;
  const href = formatUrl(Object.fromEntries(FILTER_NAMES.map(name => [name, ""])));
  return [
    `Showing ${visible.length} of ${entries.length} entries`,
    unmeasuredCount ? `, of which ${unmeasuredCount} may exceed the budget: not measured. ` : ". ",
    createElement("a", {href}, "Clear filters"),
  ];
}

export function createFilters(entries) {
  let editedInput = null; // its further keystrokes replace one history entry
  const oninput = ({target}) => {
    const isCheckbox = target.type === "checkbox";
    const replace = !isCheckbox && target === editedInput;
    updateState({[target.name]: isCheckbox ? target.checked && "1" : target.value}, {replace});
    editedInput = target;
  };
  const createLabel = (...children) => createElement("label", {}, children);
  const createBudget = (name, title) =>
    createLabel(title, createElement("input", {name, type: "number", min: 0, step: "any"}), BUDGET_UNITS[name]);
  const form = createElement(
    "form",
    {class: "controls", autocomplete: "off", oninput, onchange: () => (editedInput = null), onsubmit: () => false},
    createElement("input", {name: "search", type: "search", placeholder: "Search entries", "aria-label": "Search"}),
    createBudget("size", "Size up to"),
    createBudget("latency", "Latency up to"),
    createLabel(createElement("input", {name: "verified", type: "checkbox"}), "Verified only"),
  );
  const status = createElement("p", {role: "status", class: "note"});

  function update(state) {
    editedInput = null;
    for (const input of form.elements) {
      const value = state[input.name] ?? "";
      if (input.type === "checkbox") input.checked = Boolean(value);
      else if (input.value !== value) input.value = value; // assigning would discard a partly typed number
    }
    status.replaceChildren(...describeSelection(entries, state));
  }

  return {element: createElement("div", {}, form, status), update};
}
