// Numbers, sizes and tensors as text.

const BRIEF = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 1,
  roundingPriority: "lessPrecision",
});

export const number = (value) => (Number.isFinite(value) ? BRIEF.format(value) : "–");
export const percent = (share) => (Number.isFinite(share) ? `${number(100 * share)}%` : "–");
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const shape = (sizes) => (sizes ? `[${sizes.join(", ")}]` : "any shape");

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  if (seconds >= 1) return `${number(seconds)} s`;
  return seconds >= 0.001 ? `${number(seconds * 1e3)} ms` : `${Math.round(seconds * 1e6)} µs`;
}

export function bytes(size) {
  const power = Math.max(Math.min(Math.floor(Math.log2(size) / 10), 3), 0);
  return `${number(size / 1024 ** power)} ${["bytes", "KiB", "MiB", "GiB"][power]}`;
}

/** JSON on one line, with a space after each separator. Unlike JSON.stringify, it writes a BigInt. */
export function json(value) {
  if (Array.isArray(value)) return `[${value.map(json).join(", ")}]`;
  if (value === null || typeof value !== "object")
    return typeof value === "bigint" ? `${value}` : JSON.stringify(value);
  return jsonObject(Object.entries(value).map(([key, item]) => [key, json(item)]));
}

/** Each entry is a key and a value that is JSON already. */
export const jsonObject = (entries) =>
  `{${entries.map(([key, text]) => `${JSON.stringify(key)}: ${text}`).join(", ")}}`;

/** JSON.parse, except that an integer too large for a float becomes a BigInt. */
export function parseExactly(text) {
  const exact = (_, value, { source } = {}) => (/^-?\d{16,}$/.test(source) ? BigInt(source) : value);
  return JSON.parse(text, /\d{16}/.test(text) ? exact : undefined);
}
