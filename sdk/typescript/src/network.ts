/** Network policies, and the log of what they allowed and denied. */

import { InvalidRequest } from "./errors.js";
import { type Abortable, checkNames, listOf } from "./options.js";
import { type Decoded, decode, type Schemas } from "./schemas.js";
import type { Http } from "./transport/http.js";

/** As text, it is `example.com`, `*.example.com`, `192.0.2.1` or `10.0.0.0/8`, with or without `:PORT`. */
export type Destination = string | Schemas["Destination"];
export type CredentialRule = Schemas["CredentialRule"];
export type EgressEvent = Decoded<Schemas["EgressEvent"]>;

type Egress = Omit<Schemas["Egress-Input"], "allow" | "deny"> & { allow?: Destination[]; deny?: Destination[] };

/** It keeps the API's field names, so a policy's JSON file works as it is. */
export type NetworkPolicy = Omit<Schemas["Policy-Input"], "egress" | "tls_interception_exemptions"> & {
  egress?: Egress;
  tls_interception_exemptions?: Destination[];
};

export interface PolicyOptions {
  /** `*` is the public internet. */
  allow?: string | readonly string[];
  deny?: string | readonly string[];
  /** The operator's named lists, such as `packages`. */
  profiles?: string | readonly string[];
  /** Each one's host is allowed too. */
  credentials?: readonly CredentialRule[];
}

export interface CredentialOptions {
  /** By default `Authorization`. */
  header?: string;
  /** The header's value, where `{}` is the secret. By default `Bearer {}` for `Authorization`, and else `{}`. */
  format?: string;
  /** Sends the secret as this user's Basic password. */
  basicUser?: string;
  /** Sends the secret in the query, and not in a header. */
  queryParameter?: string;
  /** By default 443. */
  port?: number;
  pathPrefix?: string;
  methods?: CredentialRule["supported_http_methods"];
}

export interface EgressEventOptions extends Abortable {
  decision?: EgressEvent["decision"];
  /** An event's id. */
  after?: number;
  limit?: number;
}

/** Builds a network policy. Whatever it does not allow is denied. */
export function policy(options: PolicyOptions = {}): NetworkPolicy {
  checkNames(options, ["allow", "deny", "profiles", "credentials"]);
  const { allow = [], deny, profiles, credentials = [] } = options;
  const hosts = credentials.map(({ destination: { exact_host, port = 443 } }) =>
    port === 443 ? exact_host : `${exact_host}:${port}`,
  );
  const allowed = new Set(listOf(allow));
  const default_action = allowed.delete("*") ? "allow" : "deny";
  return {
    egress: {
      default_action,
      allow: [...new Set([...allowed, ...hosts])],
      deny: listOf(deny),
      profiles: listOf(profiles),
    },
    network_credential_rules: [...credentials],
  };
}

/** Builds a rule that adds a stored secret, by its name, to the sandbox's requests for `host`. */
export function credential(secret: string, host: string, options: CredentialOptions = {}): CredentialRule {
  checkNames(options, ["header", "format", "basicUser", "queryParameter", "port", "pathPrefix", "methods"]);
  const { header, format, basicUser, queryParameter, port, pathPrefix, methods } = options;
  const rule = { destination: { exact_host: host, port, path_prefix: pathPrefix }, supported_http_methods: methods };
  if (queryParameter !== undefined) {
    if ((header ?? format ?? basicUser) !== undefined) {
      throw new InvalidRequest("queryParameter cannot go with header, format or basicUser");
    }
    return {
      ...rule,
      credential_query_bindings: [{ parameter_name: queryParameter, credential_reference_id: secret }],
    };
  }
  const name = header ?? "Authorization";
  const binding = {
    header_name: name,
    credential_reference_id: secret,
    format: format ?? (name.toLowerCase() === "authorization" ? "Bearer {}" : "{}"),
    basic_user: basicUser,
  };
  return { ...rule, credential_header_bindings: [binding] };
}

export async function egressEvents(
  http: Http,
  sandboxId: string | undefined,
  { decision, after, limit, signal }: EgressEventOptions,
): Promise<EgressEvent[]> {
  const query = { sandbox_id: sandboxId, decision, after };
  return decode(await http.list("GET /v1/egress-events", { query, signal }, limit));
}
