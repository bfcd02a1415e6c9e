// One build, with its Dockerfile, and its log as it is written.

import { ApiError, call, get } from "../core/api.js";
import { h, printable } from "../core/dom.js";
import { duration, tookMs, when } from "../core/format.js";
import { can, needs } from "../core/session.js";
import { follow } from "../core/stream.js";
import { card, cardHead, setTitle } from "../ui/blocks.js";
import { badge, button, copyable } from "../ui/controls.js";
import { live } from "../ui/live.js";
import { newBuild } from "./build-form.js";

const COLOURS = /\x1b\[[\d;?]*[A-Za-z]/g;

export function buildPage({ id, signal }) {
  const path = `template-builds/${id}`;
  const log = h("pre.log", { tabindex: 0, role: "log", "aria-label": "Build log" });
  const [times, lower] = [h("span.muted"), h("div.stack", { hidden: true })];
  let unwritten = "";
  let dockerfile;

  // Only a build from a Dockerfile has one, and only members may read it.
  async function load() {
    const build = await get(path);
    const orNone = (error) => (error.status === 404 ? null : Promise.reject(error));
    if (dockerfile === undefined) {
      dockerfile = can("member") ? await get(`${path}/dockerfile`).catch(orNone) : null;
      const text = { tabindex: 0, role: "region", "aria-label": "Dockerfile" };
      if (dockerfile)
        lower.append(
          card(cardHead("Dockerfile"), h("pre.log", text, dockerfile.text.replace(/\r\n/g, "\n"))),
        );
    }
    return build;
  }

  // Once a frame, since a long log arrives in thousands of pieces.
  function write() {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    log.append(printable(unwritten.replace(COLOURS, "").replace(/\r+\n?/g, "\n")));
    unwritten = "";
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }

  function onEvent({ type, text }) {
    if (type === "log") {
      if (!unwritten) requestAnimationFrame(write);
      unwritten += text;
    } else head.refresh();
    return type === "completed";
  }

  function render(build) {
    if (lower.hidden)
      follow(`${path}/logs`, { signal, onEvent, onProblem: head.refresh, onOpen: head.refresh });
    lower.hidden = false;
    setTitle(`Build of ${build.template}`);
    times.replaceChildren(
      "Started ",
      when(build.created_at),
      build.completed_at ? `, took ${duration(tookMs(build))}` : "",
    );
    const cancel = button("Cancel the build", () => call("POST", `${path}:cancel`).then(head.refresh), {
      look: "danger",
      off: needs("member"),
    });
    const again = button("Edit and build again", () => newBuild({ ...build, ...dockerfile }), {
      icon: "pencil",
      look: build.error ? "primary" : "",
      off: needs("member") ?? (!dockerfile && "This build has no saved Dockerfile."),
    });
    const title = h("div.title", {}, h("h1", {}, build.template), badge(build.state));
    return [
      h(
        "header.page-head",
        {},
        h("div", {}, title, copyable(id)),
        h("div.actions", {}, build.completed_at ? again : cancel),
      ),
      build.error && h("p.notice", {}, ApiError.from(build.error).message),
    ];
  }

  const head = live({ signal, load, render });
  lower.append(card(cardHead("Build log", times), log));
  return h("div.stack", {}, h("a.back", { href: "#/templates" }, "← Templates"), head, lower);
}
