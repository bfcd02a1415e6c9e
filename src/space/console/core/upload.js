// Sends a file. Unlike fetch, XMLHttpRequest tells how much of a body has gone.

import { ApiError, Cancelled, UNREACHABLE, checked, credentials, urlOf } from "./api.js";

/** Like `request`. `onProgress` gets the bytes sent so far. */
export function upload(method, path, { query, body, headers, signal, onProgress }) {
  return new Promise((resolve, reject) => {
    if (signal?.aborted) return reject(new Cancelled());
    const sending = new XMLHttpRequest();
    sending.open(method, urlOf(path, query));
    for (const header of Object.entries({ Authorization: `Bearer ${credentials.token}`, ...headers }))
      sending.setRequestHeader(...header);
    sending.upload.onprogress = ({ loaded }) => onProgress?.(loaded);
    sending.onload = () => resolve(checked(new Response(sending.response || null, { status: sending.status })));
    sending.onerror = () => reject(new ApiError(UNREACHABLE));
    sending.onabort = () => reject(new Cancelled());
    signal?.addEventListener("abort", () => sending.abort());
    sending.send(body);
  });
}
