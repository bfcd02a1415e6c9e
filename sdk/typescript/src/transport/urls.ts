/** Puts a caller's text in a URL. */

import { InvalidRequest } from "../errors.js";
import { printable } from "../text.js";

// An imported image's name has slashes, and this route takes all the rest of the path.
const TAKES_SLASHES = "/v1/templates/{name}";

export function pathOf(template: string, parameters: object = {}, query: object = {}): string {
  const values = new Map(Object.entries(parameters));
  const path = template.replace(/\{(\w+)\}/g, (_, name) => segment(name, values.get(name), template === TAKES_SLASHES));
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value ?? []].flat().map((each) => `${name}=${quoted(String(each))}`),
  );
  return pairs.length ? `${path}?${pairs.join("&")}` : path;
}

/** Even when it is encoded, a slash or a dot segment would reach another route. */
function segment(name: string, value: unknown, takesSlashes: boolean): string {
  const text = String(value ?? "");
  const parts = text.split("/");
  if ((parts.length > 1 && !takesSlashes) || parts.some((part) => /^\.{0,2}$/.test(part))) {
    throw new InvalidRequest(`"${printable(text, 100)}" is not a valid ${name}`, { field: name });
  }
  return quoted(text);
}

/** A surrogate from U+DC80 to U+DCFF that stands alone is a byte of a file's name that is not UTF-8. */
function quoted(text: string): string {
  return text.replace(/[^\w.~-]/gu, (char) => {
    if (!/\p{Surrogate}/u.test(char)) return encodeURIComponent(char);
    const byte = char.charCodeAt(0) - 0xdc00;
    if (byte < 0x80 || byte > 0xff) throw new InvalidRequest(`${printable(text, 100)} is not Unicode text`);
    return `%${byte.toString(16)}`;
  });
}
