// The form that builds a template from a Dockerfile.

import { call } from "../core/api.js";
import { h } from "../core/dom.js";
import { askingToReplace, dialog, field, leadingOn } from "../ui/dialog.js";

// What was typed into a form that was then closed, by the id of the build that it began from.
const drafts = new Map();

const NEW = { id: null, template: "", text: "FROM base\n", other_fields: [] };
const REPLACES =
  "If the build succeeds, new sandboxes and pools of that name get the new template, in the whole organization.";

/** It begins with an earlier build's `template` and saved Dockerfile, if there is one. */
export function newBuild({ id, template, text, other_fields: lost } = NEW) {
  const draft = { template: template.replace(/:latest$/, ""), dockerfile: text, ...drafts.get(id) };
  const input = ({ target }) => drafts.set(id, { ...drafts.get(id), [target.name]: target.value });
  const names = lost.map((name) => name.replaceAll("_", " ")).join(", ");
  const body = [
    lost.length > 0 &&
      h(
        "p.notice",
        {},
        `This build will lack what the earlier one also had: ${names}. To keep that, use space template build.`,
      ),
    field("Name", "template", { required: true, placeholder: "app or app:v2", value: draft.template, input }),
    field("Dockerfile", "dockerfile", {
      required: true,
      rows: 12,
      value: draft.dockerfile,
      hint: "To COPY files in, use space template build.",
      input,
    }),
  ];

  async function submit(values) {
    const build = { template: values.template.trim(), dockerfile: values.dockerfile };
    const goTo = leadingOn("The build has begun. Its log is under Templates.");
    const started = await askingToReplace(
      (replace) => call("POST", "template-builds", { body: { ...build, replace } }),
      {
        title: `Replace ${build.template}?`,
        consequence: (error) => `${error.message} ${REPLACES}`,
        isTaken: ({ details }) => details.reason === "name_taken",
      },
    );
    drafts.delete(id);
    goTo(`#/builds/${started.id}`);
  }
  return dialog({
    title: id ? "Edit and build again" : "New build",
    body,
    verb: "Build",
    submit,
    isWide: true,
  });
}
