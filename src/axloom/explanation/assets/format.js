// Quantities and sentences as people read them.
"use strict";

function formatBytes(count) {
  for (const [power, unit] of [[40, "TiB"], [30, "GiB"], [20, "MiB"], [10, "KiB"]]) {
    if (count >= 2 ** power) return `${(count / 2 ** power).toFixed(1)} ${unit}`;
  }
  return `${count} B`;
}

function formatSeconds(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-4 ? `${(seconds * 1e3).toFixed(2)} ms` : `${(seconds * 1e6).toFixed(1)} µs`;
}

/** To three figures, with a decimal prefix: "27.6 GB/s". */
function formatScaled(value, unit = "") {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), 5);
  return `${Number((value / 1000 ** power).toPrecision(3))} ${"kMGTP"[power - 1] ?? ""}${unit}`.trim();
}

function formatShare(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** The compiler's sentences put names between backticks. */
function sentence(text) {
  return text.split("`").map((part, n) => (n % 2 ? html("code", part) : part));
}

/** A long name, which may then wrap after a dot or an underscore. */
function breakable(name) {
  return name.split(/(?<=[^._][._])/).map((part) => [part, html("wbr")]);
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

function range(count) {
  return Array.from({ length: count }, (_, n) => n);
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}
