// What a question before replacing a file says about it.

import { bytes } from "../../core/format.js";

export function describe({ symlink_target: target, size_bytes: size, modified_at: at }) {
  if (target) return `The one there is a link to ${target}.`;
  return `The one there has ${bytes(size)}${at ? `, and was changed on ${new Date(at).toLocaleString()}` : ""}.`;
}
