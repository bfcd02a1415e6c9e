"""Limits on what a request may ask. `bin/docs` writes docs/limits.md from the docstrings and headings."""

MIB = 1024 * 1024

# --- Requests

MAX_BODY_BYTES = 2 * MIB
"""A request's body, except for files and uploads."""
MAX_BODY_VALUES = 20_000
"""Values in a JSON body."""
MAX_HEAD_BYTES = 128 * 1024
"""A request's line and headers."""
HEAD_TIMEOUT_S = 75
"""The time to send a request's line and headers."""
DEFAULT_PAGE_SIZE = 100
"""Items in a page of a list, by default."""
MAX_PAGE_SIZE = 1000
"""Items in a page of a list."""
MAX_CURSOR_CHARS = 4096
"""A list's cursor."""
MAX_IDEMPOTENCY_KEY_CHARS = 1024
"""An `Idempotency-Key`."""
DEFAULT_WAIT_S = 10
"""The wait for an operation, by default."""
MAX_WAIT_S = 300
"""The wait for an operation, with `Prefer: wait=N`."""
MAX_DURATION_S = 366 * 86_400
"""Any duration."""

# --- Sandboxes

MAX_VCPU = 1024
"""A sandbox's vCPUs. A host gives at most 4 for each core, Firecracker 32 and QEMU 255."""
MIN_MEMORY_MIB = 128
"""A sandbox's memory, at least."""
MAX_MEMORY_MIB = 16 * 1024 * 1024
"""A sandbox's memory. With its runtime's share, it must also fit in the host's `memory_capacity_mib`."""
MAX_DISK_MIB = 131_072
"""A sandbox's disk, or a volume."""
MAX_NAME_BYTES = 256
"""The name of a sandbox or a user."""
MAX_KEY_BYTES = 128
"""A `metadata` key, or a variable's name in an env file or a Dockerfile."""
MAX_ENV_ENTRIES = 4096
"""Variables in `env`."""
MAX_VARIABLE_BYTES = 131_071  # The kernel's.
"""One environment variable, written as `NAME=VALUE`."""
MAX_ENV_VALUE_BYTES = MAX_VARIABLE_BYTES - 2
"""An environment variable's value."""
MAX_ENV_BYTES = 262_144
"""All of `env`."""
MAX_METADATA_ENTRIES = 64
"""Entries in `metadata`."""
MAX_METADATA_VALUE_BYTES = 1024
"""A value of `metadata`."""
MAX_METADATA_BYTES = 16_384
"""All of `metadata`."""

# --- Lifecycle

MAX_BATCH = 1000
"""Sandboxes in a fork or a batch."""
MAX_QUEUED_STARTS = 5000
"""An organization's sandboxes that wait for room, per API server."""
MAX_QUEUE_HOLD_S = 300
"""How long a sandbox that does not fit keeps other organizations from starting theirs."""
MAX_E2B_QUEUE_S = 30  # E2B's SDKs give a request up after a minute, and the start takes time too.
"""The wait for room of a request through E2B's API."""
MAX_UNFINISHED_OPERATIONS = 100
"""A sandbox's unfinished operations."""
MAX_SNAPSHOTS = 10_000
"""An organization's named snapshots, including its build cache."""
MAX_IDLE_STAGES = 8
"""Stages of an idle policy."""

# --- Commands

MAX_ARGUMENTS = 4096
"""A command's arguments."""
MAX_ARGUMENT_BYTES = 131_071  # The kernel's.
"""One argument."""
MAX_COMMAND_BYTES = 1280 * 1024  # With the variables, it is within the kernel's usual 2 MiB.
"""All arguments."""
MAX_COLLECTED_BYTES = 8 * MIB
"""Output that `stream: false` returns from the start of each stream."""
MAX_HELD_BYTES = 128 * MIB
"""Output buffered for an organization's `stream: false` requests. Beyond it, a 429 names the `process_id`."""
MAX_UNWRITTEN_SESSIONS = 1000
"""Commands whose records are not durable yet, per API server. Beyond it, a command waits for the disk."""
MAX_SAVED_COMMANDS = 1000
"""Commands in a sandbox's saved history. The newest are kept."""
MAX_SAVED_HISTORY_BYTES = 8 * MIB
"""A sandbox's saved history, in the database. The newest commands are kept."""
MAX_OUTPUT_PER_SAVE_BYTES = 2 * MIB
"""Output that one save adds to that history. The older commands are saved without theirs."""
MAX_QUICK_HISTORY_SAVE_S = 1
"""The wait for a guest's history before a pause or an eviction, or while the sandbox is slowed."""
MAX_HISTORY_SAVE_S = 15
"""The wait for a guest's history before a suspend, a stop or a rollback."""
MAX_SOCKET_MESSAGE_BYTES = MIB
"""A WebSocket message to a session."""

# --- Files, ports and volumes

MAX_PATH_BYTES = 4096
"""A `cwd`. A file's path can be one byte less."""
MAX_INLINE_FILE_BYTES = 16 * MIB
"""A read or a write of a file in JSON. A stream has no limit."""
MAX_BATCH_FILES = 256
"""Files in a batch of writes."""
MAX_BATCH_FILE_BYTES = 3 * MIB
"""The total size of a batch of writes."""
DEFAULT_MAX_DOWNLOAD_BYTES = 128 * 1024 * MIB
"""What the SDK or `space cp` downloads to disk, by default. `max_bytes` and `--max-size` change it."""
MAX_LIST_DEPTH = 64
"""The depth of a directory listing."""
MAX_PORT_CONNECTIONS = 512
"""Connections and streams to a sandbox's ports, per API server."""
MAX_PORT_TOKENS = 64
"""A port's tokens. The newest are kept."""
MAX_VOLUMES = 10_000
"""An organization's volumes."""
MAX_MOUNTS = 8
"""Volumes in a sandbox."""
MAX_HOST_MOUNTS = 8
"""Host directories in a sandbox."""
MIN_VOLUME_MIB = 16
"""A volume, at least."""

# --- Templates

MAX_TEMPLATE_TAGS = 10_000
"""An organization's template tags."""
MAX_BUILDS_AT_ONCE = 8
"""An organization's running builds, excluding stock templates. As many imports can run too. Others wait."""
MAX_BUILDS_UNDER_WAY = 256
"""An organization's builds that run or wait."""
MAX_IMPORTS_UNDER_WAY = 1024
"""An organization's image imports that run or wait."""
MAX_BUILD_WAIT_S = 6 * 3600
"""A build's wait for its turn."""
MAX_IMPORT_LIST = 10_000
"""Images in a list to import."""
MAX_IMPORT_LIST_BYTES = 4 * MIB
"""A file that lists images."""
MAX_PENDING_UPLOADS = 100_000
"""Builds, and uploads, that an organization requests through E2B's SDKs in a week."""
MAX_BUILD_LOG_BYTES = 8 * MIB
"""The output in a build's log."""
MAX_BUILD_SECRETS = 64
"""The secrets given to one build, for `RUN --mount=type=secret`."""
MAX_BUILD_SECRET_BYTES = 512_000  # As in BuildKit.
"""One build secret."""
MAX_MASKED_LINES = 256  # Each costs a pass over the output.
"""Lines in one step's secrets. Beyond it, the log omits the step's output."""
MAX_READY_TIMEOUT_S = 900
"""The wait for a start command to be ready."""
MAX_BUILD_COMMAND_BYTES = 262_144
"""A command in a Dockerfile, or an image's whole configuration."""

# --- Compose files of Inspect AI and Harbor

MAX_COMPOSE_BYTES = MIB
"""A Compose file, or an env file. With its aliases and variables expanded, it can be four times that."""
MAX_COMPOSE_VALUES = 100_000
"""Values in a Compose file, with its aliases expanded."""
MAX_COMPOSE_DEPTH = 32
"""Levels of values in a Compose file, and of variables in a value."""
MAX_COMPOSE_SERVICES = 64
"""Services in a project."""
COMPOSE_START_TIMEOUT_S = 600
"""The wait for Docker to start a project, beyond what its health checks allow."""

# --- Egress and secrets

MAX_DESTINATIONS = 1024
"""Destinations in one list of a policy."""
MAX_RULES_PER_EDIT = 64
"""Rules that one edit of a policy adds to each list."""
MAX_PROFILES = 32
"""Profiles in a policy."""
MAX_CREDENTIAL_RULES = 64
"""Credential rules in a policy."""
MAX_BINDINGS = 8
"""Headers in a credential rule, and also query parameters."""
MAX_SECRET_HOSTS = 256
"""Hosts that a secret is bound to."""
MAX_SECRET_HEADERS = 256
"""Extra headers that a secret is bound to, and also query parameters."""
MAX_SECRETS = 10_000
"""An organization's secrets."""
MAX_SECRET_REVOCATIONS = 10_000
"""Revoked secrets whose names an organization remembers. The oldest are forgotten."""
# A shorter one would be masked wherever it turned up by chance.
MIN_SECRET_CHARS = 8
"""A secret, at least."""
MAX_SECRET_CHARS = 8192
"""A secret."""
MAX_EVENTS_PER_SANDBOX = 100_000
"""A sandbox's egress log events of each kind."""

# --- Pools and nodes

MAX_POOL_SIZE = 1000
"""Warm sandboxes in a pool."""
MAX_NODES = 5000
"""A cluster's invited nodes."""
MAX_STANDING_INVITATIONS = 1000
"""A cluster's unrevoked invitations for data planes and Kubernetes workers."""
