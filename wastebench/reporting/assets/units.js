// Parses and formats sizes and times, in bytes and seconds.

export const SIZE_UNITS = {B: 1, kB: 1e3, MB: 1e6, GB: 1e9};
export const TIME_UNITS = {ms: 1e-3, s: 1};
const UNITS = {...SIZE_UNITS, ...TIME_UNITS, min: 60, h: 3600};

const removeFloatError = value => Number(value.toPrecision(12));

// Returns the leading value of `text`, such as "9.01 MB" or "95.6 ± 0.4", or NaN if it has none.
export function parseQuantity(text) {
  const [number, unit] = text.split(/\s/);
  return removeFloatError(parseFloat(number) * (UNITS[unit] ?? 1));
}

export function formatQuantity(value, units) {
  const candidates = Object.entries(units);
  const [unit, unitSize] = candidates.findLast(([, size]) => size <= value) ?? candidates[0];
  return `${removeFloatError(value / unitSize).toLocaleString("en")} ${unit}`;
}
