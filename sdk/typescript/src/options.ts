/** What the options of many calls share. */

import { InvalidRequest } from "./errors.js";
import type { Schemas } from "./schemas.js";

export interface Abortable {
  /** Aborting it rejects the call with the signal's reason. */
  signal?: AbortSignal;
}

/** A string runs under bash, or `sh` if there is none. An array runs as it is. */
export type Command = string | readonly string[];
export type Metadata = Readonly<Record<string, string | number | boolean>>;
/** A registry's host, a user and a password. */
export type Login = Schemas["Login"];

/** Refuses an unknown option, which the compiler misses in JavaScript. Ignoring one could open or lose something. */
export function checkNames<T extends object>(options: T, known: (keyof T & string)[]): void {
  if (typeof options !== "object" || options === null || options instanceof AbortSignal) {
    throw new TypeError(`the options must be an object, with any of ${known.join(", ")}`);
  }
  const unknown = Object.keys(options).find((name) => !known.some((each) => each === name));
  if (unknown !== undefined) throw new TypeError(`unknown option ${unknown}; there are ${known.join(", ")}`);
}

/** The same, for a call that also takes `signal`. */
export function checkOptions<T extends Abortable>(options: T, ...known: (keyof T & string)[]): void {
  checkNames(options, [...known, "signal"]);
}

/** Writes milliseconds as the API's duration. */
export function duration(ms: number, name: string): string;
export function duration(ms: number | undefined, name: string): string | undefined;
export function duration(ms: number | undefined, name: string): string | undefined {
  if (ms === undefined) return undefined;
  if (!Number.isFinite(ms) || ms < 0) {
    throw new InvalidRequest(`${name} must be a number of milliseconds, and not negative`, { field: name });
  }
  return `${(ms / 1000).toFixed(6)}s`;
}

export function listOf(items: string | readonly string[]): string[];
export function listOf(items: string | readonly string[] | undefined): string[] | undefined;
export function listOf(items: string | readonly string[] | undefined): string[] | undefined {
  return typeof items === "string" ? [items] : items && [...items];
}

export function argvOf(command: Command): string | string[] {
  return typeof command === "string" ? command : [...command];
}

/** JSON drops what is undefined, and a filter with an entry less would match more sandboxes. */
export function checkFilter(metadata: Metadata): Metadata {
  const unset = Object.keys(metadata).find((key) => !["string", "number", "boolean"].includes(typeof metadata[key]));
  if (unset !== undefined) {
    throw new InvalidRequest(`metadata.${unset} must be a string, a number or a boolean`, { field: "metadata" });
  }
  return metadata;
}

export function filtersOf(metadata: Metadata = {}): string[] {
  return Object.entries(checkFilter(metadata)).map(([key, value]) => `${key}=${value}`);
}
