// A form's fields, and what is wrong with them.

import { h } from "../core/dom.js";

let lastId = 0;

/** An input, or with `options` a list to choose from, or with `rows` a text area. It shows the errors about an API
 * field that has its `name`, or the name `api`, anywhere in its path. */
export function field(label, name, { hint, options, value, api, ...attributes } = {}) {
  const option = ([value, shown]) => h("option", { value }, shown);
  const tag = options ? "select" : attributes.rows ? "textarea" : "input";
  const id = `field-${++lastId}`;
  const own = { name, spellcheck: "false", "data-api": api, "aria-describedby": `${id}-problem ${id}-hint` };
  const control = h(tag, { ...own, ...attributes }, options?.map(option));
  if (value != null) control.value = value;
  return h(
    "div.field",
    { input: () => setProblem(control, null) },
    h("label", {}, h("span", {}, label), control),
    h("div", { id: `${id}-problem`, class: "problem" }),
    hint && h("small", { id: `${id}-hint` }, hint),
  );
}

export const fieldRow = (...fields) => h("div.field-row", {}, fields);

/** Of a form's values, those of these names that are filled in, as numbers. */
export function numbers(values, ...names) {
  return Object.fromEntries(names.filter((name) => values[name]).map((name) => [name, Number(values[name])]));
}

const controlsOf = (form) => [...form.querySelectorAll(".field [name]")].filter((each) => each.checkVisibility());

function setProblem(control, text) {
  control.ariaInvalid = text ? "true" : null;
  const place = control.closest(".field").querySelector(".problem");
  place.replaceChildren(...(text ? [h("p", { role: "alert" }, text)] : []));
}

function reveal(control) {
  control.focus();
  control.closest(".field").scrollIntoView({ block: "center" });
}

export const clearProblems = (form) => controlsOf(form).forEach((control) => setProblem(control, null));

/** False if the form has no field that the error is about. */
export function showBesideField(form, { field: path, besideField }) {
  const named = (name) => controlsOf(form).find((each) => each.name === name || each.dataset.api === name);
  const control = path?.split(".").reverse().map(named).find(Boolean);
  if (!control) return false;
  setProblem(control, besideField);
  reveal(control);
  return true;
}

/** Checks the fields' own attributes. False if all are valid. */
export function showInvalidFields(form) {
  const invalid = controlsOf(form).filter((control) => !control.checkValidity());
  for (const control of invalid) setProblem(control, whyInvalid(control));
  if (invalid.length) reveal(invalid[0]);
  return invalid.length > 0;
}

function whyInvalid({ validity, validationMessage, type, min, max, step }) {
  if (validity.badInput && type === "number") return "Must be a number.";
  if (validity.valueMissing) return "This is needed.";
  if (validity.rangeUnderflow) return `Must be at least ${min}.`;
  if (validity.rangeOverflow) return `Must be at most ${max}.`;
  if (validity.stepMismatch && !step) return "Must be a whole number.";
  if (validity.patternMismatch) return "Has characters that are not allowed here.";
  return validationMessage;
}
