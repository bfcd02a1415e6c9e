// One build, and its log as it is written.

import { call, get } from "../core/api.js";
import { h, printable } from "../core/dom.js";
import { duration, tookMs, when } from "../core/format.js";
import { can } from "../core/session.js";
import { follow } from "../core/stream.js";
import { card, cardHead, setTitle } from "../ui/blocks.js";
import { badge, button, copyable } from "../ui/controls.js";
import { live } from "../ui/live.js";

const COLOURS = /\x1b\[[\d;?]*[A-Za-z]/g;

export function buildPage({ id, signal }) {
  const path = `template-builds/${id}`;
  const log = h("pre.log", { tabindex: 0, role: "log", "aria-label": "Build log" });
  const [times, lower] = [h("span.muted"), h("div", { hidden: true })];
  let unwritten = "";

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
    });
    const title = h("div.title", {}, h("h1", {}, build.template), badge(build.state));
    return [
      h(
        "header.page-head",
        {},
        h("div", {}, title, copyable(id)),
        h("div.actions", {}, !build.completed_at && can("member") && cancel),
      ),
      build.error && h("p.notice", {}, build.error.message),
    ];
  }

  const head = live({ signal, load: () => get(path), render });
  lower.append(card(cardHead("Build log", times), log));
  return h("div.stack", {}, h("a.back", { href: "#/templates" }, "← Templates"), head, lower);
}
