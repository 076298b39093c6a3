// Shows the view and the entry that the URL names.

import {addCopyButton} from "page/copy-button.js";
import {createElement} from "page/dom.js";
import {createEntryDialog} from "page/entry-dialog.js";
import {formatEntryUrl, subscribeToState} from "page/state.js";
import {createTestSetView} from "page/test-set-view.js";

const rankings = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main");
const siteTitle = document.title;
const links = [...document.querySelectorAll("nav a[data-view]")];
const select = document.querySelector("nav select");
const viewKeys = [...select.options].map(option => option.value);
const staticViews = new Map([...main.children].map(element => [element.dataset.view, {element}]));
const showEntry = createEntryDialog(document.querySelector("dialog"), rankings);
const notice = createElement("p", {class: "warning", role: "alert"});
let shown = {};

function showView(key, ranking) {
  const view = ranking ? createTestSetView(ranking) : staticViews.get(key);
  view.element.hidden = false;
  main.replaceChildren(notice, view.element);
  if (shown.view) {
    scrollTo(0, 0);
    if (document.activeElement === document.body) main.focus({preventScroll: true});
  }
  shown = {key, view};
}

function render(state) {
  const key = viewKeys.includes(state.view) ? state.view : viewKeys[0];
  const ranking = rankings.find(candidate => candidate.key === key);
  const entry = ranking?.entries.find(candidate => candidate.key === state.entry);
  if (key !== shown.key) showView(key, ranking);
  // Opening an entry leaves the view as it is, so that focus can return to the entry's link.
  if (formatEntryUrl("") !== shown.url) shown.view.update?.(state);
  shown.url = formatEntryUrl("");
  const missingName = state.view && state.view !== key ? state.view : !entry && state.entry;
  Object.assign(notice, {
    hidden: !missingName,
    textContent: `The link names ${missingName}, which is not on this page.`,
  });
  for (const link of links) {
    link.href = formatEntryUrl("", {view: link.dataset.view});
    link.ariaCurrent = link.dataset.view === key ? "page" : null;
  }
  select.value = key;
  document.title = [entry?.label, ranking?.title, siteTitle].filter(Boolean).join(" · ");
  showEntry(ranking, entry, state);
}

for (const block of main.querySelectorAll(".code")) addCopyButton(block);
select.onchange = () => location.assign(formatEntryUrl("", {view: select.value}));
document.querySelector(".skip-link").onclick = () => main.focus();
if (!location.hash) history.replaceState(null, "", formatEntryUrl("", {view: viewKeys[0]}));
subscribeToState(render);
