// Modal forms and questions.

import { ApiError } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { button } from "./controls.js";

/** `submit` gets the fields by name. If it fails, the form stays and says why. Resolves once it has closed. */
export function dialog({
  title,
  body,
  verb,
  submit,
  dismissal = verb ? "Cancel" : "Close",
  isDanger = false,
  isWide = false,
}) {
  const problem = h("div");
  const go = verb && h(isDanger ? "button.primary.danger" : "button.primary", { type: "submit" }, verb);
  async function onSubmit(event) {
    event.preventDefault();
    if (!go || go.ariaBusy) return;
    go.ariaBusy = "true";
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      element.close();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      fill(problem, h("p.notice", { role: "alert" }, error.message));
    } finally {
      go.ariaBusy = null;
    }
  }
  const buttons = h(
    "footer",
    {},
    button(dismissal, () => element.close()),
    go,
  );
  const form = h(
    "form",
    { submit: onSubmit, autocomplete: "off" },
    h("h2", {}, title),
    body,
    problem,
    buttons,
  );
  const element = h(isWide ? "dialog.wide" : "dialog", { "aria-label": title }, form);
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => element.addEventListener("close", () => resolve(element.remove())));
}

export function confirm(title, consequence, verb, submit) {
  return dialog({ title, body: h("p.muted", {}, consequence), verb, submit, isDanger: true });
}

/** An input, or with `options` a list to choose from, or with `rows` a text area. */
export function field(label, name, { hint, options, value, ...attributes } = {}) {
  const option = ([value, shown]) => h("option", { value }, shown);
  const tag = options ? "select" : attributes.rows ? "textarea" : "input";
  const control = h(tag, { name, spellcheck: "false", ...attributes }, options?.map(option));
  if (value != null) control.value = value;
  return h("div.field", {}, h("label", {}, h("span", {}, label), control), hint && h("small", {}, hint));
}

export const fieldRow = (...fields) => h("div.field-row", {}, fields);

/** Of a form's values, those of these names that are filled in, as numbers. */
export function numbers(values, ...names) {
  return Object.fromEntries(names.filter((name) => values[name]).map((name) => [name, Number(values[name])]));
}
