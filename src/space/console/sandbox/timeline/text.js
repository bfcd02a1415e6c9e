// A command's output as plain text, about as a terminal would leave it.

const SEQUENCE =
  /\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,256}(?:\x07|\x1b\\)|[()][0-~]|[0-Z^-~])|\x07/g;

/** Without escape sequences. Of a line that was redrawn, such as a progress bar, the last version stays. */
export function plainText(text) {
  const lines = text
    .replace(SEQUENCE, "")
    .replace(/[^\n\x08]\x08/gu, "")
    .replaceAll("\x08", "")
    .split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

/** Joins the chunks that follow each other on one stream. A character may be split between chunks. */
export function runsOf(chunks) {
  const [decoders, runs] = [{ stdout: new TextDecoder(), stderr: new TextDecoder() }, []];
  for (const { stream, bytes } of chunks) {
    if (runs.at(-1)?.stream !== stream) runs.push({ stream, text: "" });
    runs.at(-1).text += decoders[stream].decode(bytes, { stream: true });
  }
  return runs.map(({ stream, text }) => ({ stream, text: plainText(text) }));
}
