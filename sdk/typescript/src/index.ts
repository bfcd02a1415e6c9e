/// <reference lib="esnext.disposable" preserve="true" />

export { Client, type ClientOptions, type ListOptions } from "./client.js";
export type { BackgroundProcess, CommandInfo, HistoryOptions, OutputSoFar, ProcessInfo } from "./commands/history.js";
export type { Process } from "./commands/process.js";
export { CommandFailed, CommandTimedOut, type Output, type Result } from "./commands/result.js";
export type { Shell, ShellInfo, ShellOptions, ShellRunOptions, ShellStartOptions } from "./commands/shell.js";
export type { Signal } from "./commands/signals.js";
export type { CommandOptions, RunOptions, StartOptions } from "./commands/start.js";
export type { ForkOptions, SandboxOptions } from "./creation.js";
export {
  CapacityUnavailable,
  Conflict,
  FailedPrecondition,
  Forbidden,
  GuestError,
  HostError,
  IdempotencyConflict,
  InvalidRequest,
  NotFound,
  OperationFailed,
  QuotaExceeded,
  RateLimited,
  ServiceUnavailable,
  SpaceError,
  Unauthorized,
} from "./errors.js";
export type { EventOptions, LifecycleEvent } from "./events.js";
export type { Data, ReadOptions } from "./files/content.js";
export type { DownloadOptions, UploadOptions } from "./files/copies.js";
export type {
  EditOptions,
  EditResult,
  FileInfo,
  FileLines,
  Files,
  GlobOptions,
  GlobResult,
  GrepOptions,
  GrepResult,
  LinesOptions,
  ListFilesOptions,
  MoveOptions,
  WriteOptions,
} from "./files/files.js";
export type { FileEvent } from "./files/watch.js";
export type { Forward, ForwardOptions } from "./forwarding.js";
export {
  type CredentialOptions,
  type CredentialRule,
  credential,
  type Destination,
  type EgressEvent,
  type EgressEventOptions,
  type NetworkPolicy,
  type PolicyOptions,
  policy,
} from "./network.js";
export type { Abortable, Command, Login, Metadata } from "./options.js";
export type { Port, Ports } from "./ports.js";
export { Sandbox, type SandboxInfo } from "./sandbox.js";
export type { Schemas } from "./schemas.js";
export type { BindOptions, SecretInfo, SecretOptions, SecretScope, Secrets } from "./secrets.js";
export type { SnapshotInfo } from "./snapshots.js";
export type { Subscription } from "./subscription.js";
export type { BuildOptions, TemplateInfo, TemplateOptions, Templates } from "./templates/templates.js";
export type { VolumeInfo, Volumes } from "./volumes.js";
