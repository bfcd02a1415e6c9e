// A page's state in the address, as in #/path?name=value, so that Back, a reload and a shared link all keep it.

/** Has a "params" event when they change and the page and its tab stay. */
export const address = new EventTarget();

// URLSearchParams would lose the lone surrogates that stand for bytes in a file's name.
const encode = (text) =>
  text.replace(/[^\w.~/:@=,-]/gu, (char) =>
    char.isWellFormed() ? encodeURIComponent(char) : `%u${char.charCodeAt(0).toString(16)}`,
  );

const decode = (text) =>
  text.replace(/%u(d[c-f][\da-f]{2})|(?:%[\da-f]{2})+/gi, (escaped, surrogate) =>
    surrogate
      ? String.fromCharCode(parseInt(surrogate, 16))
      : new TextDecoder("utf-8", { ignoreBOM: true }).decode(
          Uint8Array.from(escaped.slice(1).split("%"), (byte) => parseInt(byte, 16)),
        ),
  );

export const currentPath = () => location.hash.replace(/^#\/?/, "").split("?")[0];

function params() {
  const pairs = location.hash.split(/\?(.*)/s)[1]?.split("&") ?? [];
  return Object.fromEntries(pairs.map((pair) => pair.split(/=(.*)/s, 2).map(decode)));
}

/** Empty if the address has none of that name. */
export const param = (name) => params()[name] ?? "";

/** The address of a page. Empty values are left out. */
export function hrefOf(path, values = {}) {
  const pairs = Object.entries(values).filter(([, value]) => value != null && value !== "");
  const query = pairs.map(([name, value]) => `${encode(name)}=${encode(String(value))}`).join("&");
  return `#/${path}${query && `?${query}`}`;
}

/** Keeps the others. Back undoes it, unless it is to `replace` the history's current entry. */
export function setParams(changes, { replace = false } = {}) {
  const href = hrefOf(currentPath(), { ...params(), ...changes });
  if (href === hrefOf(currentPath(), params())) return;
  history[replace ? "replaceState" : "pushState"](null, "", href);
  address.dispatchEvent(new Event("params"));
}

export const onParams = (signal, listener) => address.addEventListener("params", () => listener(), { signal });
