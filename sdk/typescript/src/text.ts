/** Text from users' files and from guests. */

/** Returns one line, in which control characters show as escapes and cannot drive a terminal. */
export function printable(text: string, maxLength = 500): string {
  const shown = text
    .slice(0, maxLength)
    .replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (char) => (char === "\n" ? "\\n" : `\\u{${char.codePointAt(0)?.toString(16)}}`));
  return text.length > maxLength ? `${shown}...` : shown;
}

/** Decodes a file as editors save it: UTF-8, with or without a BOM, or UTF-16. Undefined if it is neither. */
export function decodeSaved(raw: Uint8Array): string | undefined {
  const mark = Buffer.from(raw.subarray(0, 2)).toString("hex");
  const encoding = mark === "fffe" ? "utf-16le" : mark === "feff" ? "utf-16be" : "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(raw);
  } catch {
    return undefined;
  }
}

export function bytesOf(data: string | Uint8Array): Uint8Array {
  if (typeof data === "string") return new TextEncoder().encode(data);
  if (!ArrayBuffer.isView(data)) throw new TypeError("data must be a string or a Uint8Array");
  return data;
}

export function base64Of(data: Uint8Array): string {
  return Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64");
}

/** Unlike `Buffer.concat`, it shares its memory with nothing, and is a plain `Uint8Array`. */
export function concat(parts: readonly Uint8Array[]): Uint8Array<ArrayBuffer> {
  const whole = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    whole.set(part, offset);
    offset += part.length;
  }
  return whole;
}
