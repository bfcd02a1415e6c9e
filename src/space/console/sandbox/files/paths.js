// Paths in a sandbox. A lone surrogate in one stands for a byte that is not UTF-8.

export const partsOf = (path) => path.split("/").filter(Boolean);
export const pathOf = (parts) => `/${parts.join("/")}`;
export const parentOf = (path) => pathOf(partsOf(path).slice(0, -1));
export const join = (directory, name) => pathOf([...partsOf(directory), name]);

export function pathQuery(path) {
  const encode = (char) =>
    /^[\udc80-\udcff]$/u.test(char)
      ? `%${char.charCodeAt(0).toString(16).slice(2)}`
      : encodeURIComponent(char);
  return `path=${[...path].map(encode).join("")}`;
}
