// The details of one entry on one test set.

import {addCopyButton} from "page/copy-button.js";
import {createElement, createHeaderCell, createTable} from "page/dom.js";
import {createMisclassifications} from "page/misclassifications.js";
import {formatEntryUrl, formatUrl} from "page/state.js";

const MAX_HORIZONTAL_CLASSES = 8; // with more, the column titles are vertical

function createConfusionMatrix({classes}, entry) {
  const showImages = () => document.querySelector(".misclassifications").scrollIntoView();
  const rows = classes.map((label, row) => {
    const counts = entry.confusion[row];
    const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
    const cells = classes.map((predicted, column) => {
      const count = counts[column];
      if (!count) return createElement("td");
      const hasImages = entry.misclassifications && row !== column;
      const content = hasImages
        ? createElement("a", {href: formatUrl({label, predicted}), onclick: showImages}, count)
        : count;
      return createElement(
        "td",
        {style: `--fraction: ${count / total}`, title: `${label}, predicted as ${predicted}`},
        content,
      );
    });
    return createElement("tr", {}, createHeaderCell("row", label), createElement("td", {}, entry.classF1[row]), cells);
  });
  const headers = ["Class", "F1", ...classes].map(title => createHeaderCell("col", createElement("span", {}, title)));
  const className = classes.length > MAX_HORIZONTAL_CLASSES ? "confusion large" : "confusion";
  return createTable({label: "Confusion matrix", class: className}, headers, createElement("tbody", {}, rows));
}

function createFactList(facts, className) {
  const items = Object.entries(facts)
    .filter(([, value]) => value)
    .map(([term, value]) => createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, value)));
  return createElement("dl", {class: className}, items);
}

function createLinkList(links) {
  return (
    links.length > 0 &&
    createElement(
      "span",
      {class: "links"},
      links.map(([text, href]) => createElement("a", {href}, text)),
    )
  );
}

function createContent(ranking, entry, rankings) {
  const status = entry.isLocal
    ? "Your entry"
    : entry.isTrusted
      ? "Verified by the maintainers"
      : "Not verified, and ranked separately";
  const otherTestSets = rankings
    .filter(other => other !== ranking && other.entries.some(({key}) => key === entry.key))
    .map(other => [other.title, formatEntryUrl(entry.key, {view: other.key})]);
  const closeButton = createElement("form", {method: "dialog"}, createElement("button", {autofocus: ""}, "Close"));
  return [
    createElement("header", {}, createElement("h2", {id: "dialog-title"}, entry.label), closeButton),
    createElement("p", {class: "note"}, `${status} · rank ${entry.rank} on ${ranking.title}`),
    createFactList(entry.cells, "figures"),
    createElement("h3", {}, "Reproduce it"),
    addCopyButton(createElement("div", {class: "code"}, createElement("pre", {}, entry.command))),
    createFactList(
      {...entry.facts, Files: createLinkList(Object.entries(entry.links)), "Also on": createLinkList(otherTestSets)},
      "facts",
    ),
    createElement("h3", {}, "F1 by class, and confusion matrix"),
    createElement(
      "p",
      {class: "note"},
      "Image counts, as means over seeds, with a row per label and a column per predicted class.",
    ),
    createConfusionMatrix(ranking, entry),
  ];
}

// Returns a function that shows `entry` of `ranking`, or closes `dialog` if there is none.
export function createEntryDialog(dialog, rankings) {
  let shownEntry, misclassifications;
  dialog.onclose = () => {
    if (shownEntry && !dialog.open) location.assign(formatEntryUrl(""));
  };

  return (ranking, entry, state) => {
    const hasChanged = entry !== shownEntry;
    shownEntry = entry;
    if (!entry) return dialog.close();
    if (hasChanged) {
      misclassifications = entry.misclassifications && createMisclassifications(ranking, entry);
      dialog.replaceChildren(
        createElement("div", {}, createContent(ranking, entry, rankings), misclassifications?.element),
      );
      if (dialog.open) dialog.querySelector("[autofocus]").focus();
      else dialog.showModal();
      dialog.scrollTop = 0;
    }
    misclassifications?.update(state);
  };
}
