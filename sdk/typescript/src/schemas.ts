/** The API's types, which come from its OpenAPI document, and the form in which callers get its records. */

import type { components, paths } from "./openapi.js";

export type Schemas = components["schemas"];

type Method = "get" | "post" | "put" | "patch" | "delete";

/** A method and a path, such as `GET /v1/volumes/{name}`. */
export type Route = {
  [P in keyof paths]: {
    [M in Method]: paths[P][M] extends { responses: unknown } ? `${Uppercase<M>} ${P}` : never;
  }[Method];
}[keyof paths];

type Operation<R> = R extends `${infer M} ${infer P extends keyof paths}` ? paths[P][Lowercase<M> & Method] : never;
type Json<T> = T extends { content: { "application/json": infer Body } } ? Body : never;

/** What a route takes. */
export type Input<R extends Route> =
  Operation<R> extends { parameters: infer Parameters; requestBody?: infer Body }
    ? Pick<Parameters, keyof Parameters & ("path" | "query")> & { body?: Json<Body> }
    : never;

/** What a route answers with, if it succeeds. */
export type Answer<R extends Route> =
  Operation<R> extends { responses: infer Responses } ? Json<Responses[keyof Responses & (200 | 201 | 202)]> : never;

export type Item<R extends Route> = Answer<R> extends { data: (infer Each)[] } ? Each : never;

type CamelCase<Name> = Name extends `${infer Head}_${infer Tail}` ? `${Head}${Capitalize<CamelCase<Tail>>}` : Name;

/** One of the API's records, with its fields in camel case and its times as dates. */
export type Decoded<T> = T extends (infer Each)[]
  ? Decoded<Each>[]
  : T extends object
    ? {
        [K in keyof T as CamelCase<K>]: K extends "metadata" | "env"
          ? T[K]
          : K extends "at" | `${string}_at`
            ? Date | Extract<T[K], null>
            : Decoded<T[K]>;
      }
    : T;

export function decode<T>(record: T): Decoded<T> {
  if (Array.isArray(record)) return record.map(decode) as Decoded<T>;
  if (typeof record !== "object" || record === null) return record as Decoded<T>;
  const fields = Object.entries(record).map(([name, value]) => {
    if (name === "metadata" || name === "env") return [name, value]; // Their keys are the user's.
    const isTime = /(^|_)at$/.test(name) && typeof value === "string";
    return [name.replace(/_(.)/g, (_, next) => next.toUpperCase()), isTime ? new Date(value) : decode(value)];
  });
  return Object.fromEntries(fields);
}
