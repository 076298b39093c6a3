// The images that a local entry misclassified, filtered by label and by predicted class.

import {createElement} from "page/dom.js";
import {updateState} from "page/state.js";

function createFigure({name, label, thumbnail, predicted, errorCount, seedCount}) {
  const source = `data:image/jpeg;base64,${thumbnail}`;
  const lines = [
    `Label: ${label}`,
    `Predicted: ${predicted.join(" or ")}`,
    seedCount > 1 && `${errorCount} of ${seedCount} seeds`,
  ];
  return createElement(
    "figure",
    {},
    thumbnail && createElement("img", {src: source, alt: "", loading: "lazy", width: 96, height: 96}),
    createElement(
      "figcaption",
      {},
      createElement("b", {}, name),
      lines.map(line => line && createElement("div", {}, line)),
    ),
  );
}

export function createMisclassifications({classes, images}, entry) {
  const errors = entry.misclassifications.map(([imageIndex, predictions]) => {
    const [name, labelIndex, thumbnail] = images[imageIndex];
    const wrongClasses = predictions.filter(index => index !== labelIndex).map(index => classes[index]);
    const predicted = [...new Set(wrongClasses)];
    return {
      name,
      label: classes[labelIndex],
      thumbnail,
      predicted,
      errorCount: wrongClasses.length,
      seedCount: predictions.length,
    };
  });
  const createSelect = name => {
    const options = [new Option("Any class", ""), ...classes.map(className => new Option(className, className))];
    return createElement("select", {name, onchange: ({target}) => updateState({[name]: target.value})}, options);
  };
  const selects = {Label: createSelect("label"), Predicted: createSelect("predicted")};
  const status = createElement("span", {role: "status", class: "note"});
  const grid = createElement("div", {class: "image-grid"});

  function update(state) {
    for (const select of Object.values(selects))
      select.value = classes.includes(state[select.name]) ? state[select.name] : "";
    const label = selects.Label.value;
    const predicted = selects.Predicted.value;
    const visible = errors.filter(
      error => (!label || error.label === label) && (!predicted || error.predicted.includes(predicted)),
    );
    status.textContent = `${visible.length.toLocaleString("en")} of ${errors.length.toLocaleString("en")} images`;
    grid.replaceChildren();
    for (const error of visible) grid.append(createFigure(error));
  }

  const labels = Object.entries(selects).map(([title, select]) => createElement("label", {}, title, select));
  const controls = createElement("div", {class: "controls"}, labels, status);
  const heading = createElement("h3", {}, "Misclassified images");
  return {element: createElement("section", {class: "misclassifications"}, heading, controls, grid), update};
}
