// For the tabs that need a running sandbox. None of them wakes one by itself.

import { button } from "../ui/controls.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { card } from "../ui/blocks.js";
import { actionsFor } from "./actions.js";

export function asleep(box, what) {
  const wake = actionsFor(box.sandbox, box.refresh).find(({ icon }) => icon === "play");
  const action =
    wake && button(`${wake.label} it`, wake.run, { icon: "play", look: "primary", off: wake.off });
  return empty("moon", `The sandbox is ${box.sandbox.state}`, `${what} only while it runs.`, action);
}

/** Like `live`, while it runs. */
export function whileRunning(box, what, { load, render, ...options }) {
  async function loadIfRunning() {
    const { state } = box.sandbox;
    if (state !== "running") return { state };
    return { state, data: await load() };
  }
  const view = live({
    ...options,
    load: loadIfRunning,
    render: ({ state, data }) => (state === "running" ? render(data) : card(asleep(box, what))),
  });
  box.addEventListener("state", view.refresh, { signal: options.signal });
  return view;
}
