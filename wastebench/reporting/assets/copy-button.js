// Adds a copy button to a block of code.

import {createElement} from "page/dom.js";

const FEEDBACK_MILLISECONDS = 2000;

// `block` holds one <pre>.
export function addCopyButton(block) {
  const code = block.querySelector("pre");
  const button = createElement("button", {"aria-live": "polite"}, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // browsers withhold the clipboard from plain HTTP and sandboxed frames
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), FEEDBACK_MILLISECONDS);
  };
  block.append(button);
  return block;
}
