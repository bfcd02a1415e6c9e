// Numbers and times, for people.

import { h } from "./dom.js";

export const MIB = 2 ** 20;

export const count = (number) => number.toLocaleString("en");
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const shortId = (id) => `${id.split("_")[0]}-${id.slice(-12)}`;
export const nameOf = (sandbox) => sandbox.name?.trim() || shortId(sandbox.id);
export const tookMs = (work) => Date.parse(work.completed_at) - Date.parse(work.created_at);

const short = (number) => Number(number.toFixed(number < 10 ? 1 : 0));

export function bytes(size) {
  const power = size < 1 ? 0 : Math.min(Math.floor(Math.log2(size) / 10), 4);
  return `${short(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Never rounded, for a size that someone has chosen. */
export function mebibytes(mib) {
  const power = [2, 1, 0].find((power) => mib % 1024 ** power === 0 && mib >= 1024 ** power) ?? 0;
  return `${count(mib / 1024 ** power)} ${["MiB", "GiB", "TiB"][power]}`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120_000) return `${short(ms / 1000)} s`;
  return ms < 3_600_000 ? `${short(ms / 60_000)} min` : `${short(ms / 3_600_000)} h`;
}

/** An element that stays true as time passes. */
export function when(moment) {
  return moment
    ? h("time", { datetime: moment, title: new Date(moment).toLocaleString() }, relative(moment))
    : "–";
}

function relative(moment) {
  const seconds = (Date.now() - Date.parse(moment)) / 1000;
  const size = Math.abs(seconds);
  if (size < 10) return "just now";
  if (size > 30 * 86_400) return new Date(moment).toLocaleDateString(undefined, { dateStyle: "medium" });
  const [each, unit] = [
    [86_400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ].find(([each]) => size >= each);
  return seconds > 0 ? `${Math.floor(size / each)} ${unit} ago` : `in ${Math.round(size / each)} ${unit}`;
}

setInterval(() => {
  for (const time of document.querySelectorAll("time")) time.textContent = relative(time.dateTime);
}, 5000);
