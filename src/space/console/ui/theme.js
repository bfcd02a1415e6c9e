// Light or dark: the system's choice, unless one has been made here.

const KEY = "space.theme";
const root = document.documentElement;

root.dataset.theme = localStorage.getItem(KEY) ?? "system";

export function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (root.dataset.theme === "system" ? system : root.dataset.theme) === "dark" ? "light" : "dark";
  localStorage.setItem(KEY, (root.dataset.theme = other === system ? "system" : other));
}
