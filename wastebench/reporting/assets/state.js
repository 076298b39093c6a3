// The URL fragment holds the page's whole state, so reload, Back and Forward need no code of their own.

export const FILTER_NAMES = ["search", "size", "latency", "verified"];
const listeners = [];

export const getState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// Returns the URL fragment of the current state with `changes`. An empty value removes its key.
export function formatUrl(changes) {
  const parameters = Object.entries({view: "", ...getState(), ...changes}).filter(([, value]) => value);
  return `#${new URLSearchParams(parameters)}`.replaceAll("%2F", "/");
}

export const formatEntryUrl = (key, changes) => formatUrl({entry: key, label: "", predicted: "", ...changes});

// With `replace`, the current history entry is overwritten.
export function updateState(changes, {replace = false} = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", formatUrl(changes));
  notifyListeners();
}

function notifyListeners() {
  for (const listener of listeners) listener(getState());
}

// Calls `listener` with the state, now and after each change.
export function subscribeToState(listener) {
  listeners.push(listener);
  listener(getState());
}

addEventListener("popstate", notifyListeners); // also fires when a link changes the fragment
