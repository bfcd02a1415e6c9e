/**
 * The rules of `.dockerignore`: the last pattern that matches a path, or a directory above it, decides.
 * A test compares them with the Python SDK's, so that both send the same build context.
 */

import { posix } from "node:path";
import { InvalidRequest } from "../errors.js";
import type { Choice } from "../files/pack.js";
import { printable } from "../text.js";

const MAX_PATTERNS = 10_000;

const ANY_DIRECTORIES = "**";
const CLASS_CHAR = String.raw`(?:\\.|[^\\\]\-])`;
const RANGE = new RegExp(`(${CLASS_CHAR})(?:-(${CLASS_CHAR}))?`, "gu");
// Go's filepath.Match: only ^ negates a class, and a - that is meant literally must be escaped.
const TOKEN = new RegExp(String.raw`\*+|\\.|\[(?:\^|(?!\^))(?:${CLASS_CHAR}(?:-${CLASS_CHAR})?)+\]|.`, "gsu");

type Segment = RegExp | typeof ANY_DIRECTORIES;

interface Pattern {
  segments: Segment[];
  isException: boolean;
}

export class Ignore {
  readonly #patterns: Pattern[] = [];

  /** `name` is the file's, for errors. */
  constructor(text: string, name: string) {
    for (const [index, line] of text.split(/\r\n?|\n/).entries()) {
      if (line.startsWith("#") || !line.trim()) continue;
      try {
        if (this.#patterns.push(parse(line.trim())) > MAX_PATTERNS) {
          throw new InvalidRequest(`there are more than ${MAX_PATTERNS} patterns`);
        }
      } catch (error) {
        if (!(error instanceof InvalidRequest)) throw error;
        throw new InvalidRequest(`${printable(name)}, line ${index + 1}: ${error.message}`);
      }
    }
  }

  choose(path: string, isDirectory: boolean): Choice {
    const names = path.split("/");
    let mayHoldException = false;
    for (const { segments, isException } of this.#patterns.toReversed()) {
      const outcome = follow(segments, names);
      if (outcome === "matches") return isException ? "keep" : mayHoldException ? "search" : "skip";
      mayHoldException ||= isDirectory && isException && outcome === "may match within";
    }
    return "keep";
  }
}

function follow(segments: Segment[], names: string[]): "matches" | "may match within" | "fails" {
  const closure = (reached: number[]) => {
    const positions = new Set(reached);
    for (const at of positions) if (segments[at] === ANY_DIRECTORIES) positions.add(at + 1);
    return [...positions];
  };
  let positions = closure([0]);
  for (const name of names) {
    positions = closure(
      positions.flatMap((at) => {
        const segment = segments[at];
        if (segment === ANY_DIRECTORIES) return [at];
        return segment?.test(name) ? [at + 1] : [];
      }),
    );
    if (positions.includes(segments.length)) return "matches";
    if (!positions.length) return "fails";
  }
  return "may match within";
}

function parse(line: string): Pattern {
  const pattern = line.replace(/^!/, "").trim();
  if (!pattern) throw new InvalidRequest("a pattern must follow the !");
  const names = posix
    .normalize(pattern)
    .replace(/^\/|\/$/g, "")
    .split("/");
  const segments = names.flatMap((name, index): Segment[] => {
    const tokens = name.match(TOKEN) ?? [];
    const isLast = index === names.length - 1;
    const before: Segment[] = tokens[0]?.startsWith("**") ? [ANY_DIRECTORIES] : [];
    if (before.length && tokens.length === 1 && !isLast) return before;
    // At the very end ** needs nothing more, as a match covers all that is below it.
    const after: Segment[] = tokens.at(-1)?.startsWith("**") && !isLast ? [ANY_DIRECTORIES] : [];
    return [...before, compile(tokens), ...after];
  });
  return { segments, isException: line.startsWith("!") };
}

function compile(tokens: string[]): RegExp {
  const runs = [""];
  for (const token of tokens) runs.push(token.startsWith("*") ? "" : runs.pop() + oneCharacter(token));
  // The earliest place for a run between two stars is as good as any. A lookahead never tries another.
  const middle = runs.slice(1, -1).map((run, index) => `(?=(.*?${run}))\\${index + 1}`);
  return new RegExp(`^${runs[0]}${middle.join("")}${runs.length > 1 ? `.*${runs.at(-1)}` : ""}$`, "su");
}

function oneCharacter(token: string): string {
  if (token === "[") throw new InvalidRequest("a [ starts no valid class: write \\[ for the character itself");
  if (token === "\\") throw new InvalidRequest("a \\ escapes nothing: names are separated by /");
  if (token === "?") return ".";
  if (!token.startsWith("[")) return escaped(codeOf(token));
  const negation = token.startsWith("[^") ? "^" : "";
  const ranges = [...token.slice(1 + negation.length, -1).matchAll(RANGE)].map(([, low = "", high = low]) => {
    if (codeOf(low) > codeOf(high)) throw new InvalidRequest(`a range in ${printable(token, 60)} runs backwards`);
    return `${escaped(codeOf(low))}-${escaped(codeOf(high))}`;
  });
  return `[${negation}${ranges.join("")}]`;
}

/** Of a character, with or without a backslash before it. */
function codeOf(token: string): number {
  return [...token].at(-1)?.codePointAt(0) ?? 0;
}

function escaped(code: number): string {
  return `\\u{${code.toString(16)}}`;
}
