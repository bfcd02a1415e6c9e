"""Every setting, with its default and description, and the values that are derived from settings."""

# ruff: noqa: RUF012 - pydantic copies defaults, and ruff cannot tell that SettingsSources is a model.

import json
import os
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator
from pydantic_settings import SettingsConfigDict

from space.installation import DEFAULT_CONFIG_FILE, DEFAULT_DATA_DIR, Installation
from space.model import limits
from space.model.digests import digest_of
from space.model.egress.destinations import Destination
from space.model.egress.policy import PolicyLimits
from space.model.errors import HostError
from space.model.images import DOCKER_HUB
from space.model.proxies import NoProxy, Proxies, Proxy
from space.model.runtimes import Isolation
from space.model.template import DEFAULT_TEMPLATE, PACKAGES_PROFILE
from space.settings import fields
from space.settings.sources import SettingsSources

# Where snapshots go, and the limits that each node's gateway enforces.
_SHARED = (
    "object_store",
    "egress_private_cidr",
    "egress_ceiling",
    "egress_profiles",
    "egress_permit_exemptions",
    "min_isolation",
)


class PoolSetting(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    template: fields.TemplateReference = DEFAULT_TEMPLATE
    runtime: str | None = None
    vcpu: int | None = Field(None, ge=1, le=limits.MAX_VCPU)
    memory_mib: int | None = Field(None, ge=limits.MIN_MEMORY_MIB, le=limits.MAX_MEMORY_MIB)
    disk_mib: int | None = Field(None, ge=1, le=limits.MAX_DISK_MIB)
    size: int = Field(ge=0, le=limits.MAX_POOL_SIZE)

    @property
    def resources(self) -> dict[str, int]:
        """The sizes that this pool sets. The template supplies the rest."""
        return self.model_dump(include={"vcpu", "memory_mib", "disk_mib"}, exclude_none=True)


class Settings(SettingsSources):
    """`bin/docs` writes docs/configuration.md from the docstrings and the `# ---` headings."""

    model_config = SettingsConfigDict(env_prefix="SPACE_", env_ignore_empty=True, frozen=True)

    # --- The server

    data_dir: fields.ResolvedPath = DEFAULT_DATA_DIR
    """The directory for all state. Installations with different directories and ports can share a host."""
    cache_dir: fields.ResolvedPath = Path("/var/cache/space")
    """Build results, shared by installations. Safe to delete."""
    listen: fields.ListenAddress = IPv4Address("127.0.0.1")
    """The address that the API and the console listen on. Use TLS for anything but loopback."""
    port: int = Field(8080, ge=0, le=65535)
    """The port of the API and the console. 0 picks a free one."""
    group: str | None = Field(None, pattern=r"^[^\x00-\x1f:]{1,256}$")
    """The Unix group whose members [use the server](rootless.md#the-group-space) without sudo, or `off`.
    If unset, `space` in `/etc/group`, unless an upgrade or a restore found it there."""
    public_url: fields.Origin | None = None
    """The server's URL for clients, such as `https://space.example.com`. The console accepts this host
    name."""
    tls_certificate_file: fields.CertificatePath | None = None
    """The API's TLS certificate chain, in PEM. A renewed one is loaded without a restart."""
    tls_key_file: fields.CertificatePath | None = None
    """The certificate's private key, in PEM."""
    requests_per_second: int = Field(1000, ge=1, le=10**6)
    """The default request rate limit of an organization, over all API servers."""
    audit_log_days: int = Field(365, ge=1, le=36_500)
    """How long the audit log and usage records are kept."""
    log_format: Annotated[Literal["text", "json"], fields.ANY_CASE] = "text"
    """The format of the services' logs."""
    database_url: SecretStr | None = None
    """`postgresql://USER:PASSWORD@HOST:PORT/NAME`. By default the server runs a private PostgreSQL."""
    debian_mirror: SecretStr | None = None
    """The apt mirror for guest packages, by default the host's. It must carry trixie."""
    pool_size: int = Field(2, ge=0, le=limits.MAX_POOL_SIZE)
    """The size of the warm pool for the default template and size."""
    pools: list[PoolSetting] = []
    """More [warm pools](#pools). JSON in an environment variable."""
    memory_capacity_mib: int | None = Field(None, ge=limits.MIN_MEMORY_MIB)
    """Total memory for sandboxes. By default the host's, less a tenth or 512 MiB."""
    memory_overcommit: float = Field(20, ge=1, le=1000)
    """How many times that may be promised, while [measured use](#memory) leaves room. 1 reserves in full."""
    disk_reserve_mib: int = Field(1024, ge=0)
    """Disk that sandboxes must leave free; see [capacity](#capacity)."""
    disk_cache_mib: int | None = Field(None, ge=0)
    """The size of a node's [disk cache](storage.md#disk-cache). By default a quarter of the disk."""
    queue_timeout_s: int = Field(600, ge=0, le=limits.MAX_DURATION_S)
    """How long a sandbox [waits for room](sandboxes.md#waiting-for-room) by default. 0 fails at once."""
    volume_save_interval_s: int = Field(60, ge=1, le=86_400)
    """How often a writer's changes to a [volume](sandboxes.md#volumes) are saved to the object store."""
    guest_silence_s: int = Field(30, ge=5, le=3600)
    """How long a guest's kernel may be unresponsive before its sandbox is marked failed."""

    # --- Runtimes
    # [Runtimes](runtimes.md) explains the choices.

    runtime: fields.RuntimeName = "auto"
    """The default runtime. `auto` picks the strongest isolation, but never emulation."""
    runtime_alias: fields.RuntimeAliases = {}
    """`["firecracker=qemu"]` serves requests for one runtime with another."""
    runtimes: fields.RuntimeNames = None
    """The runtimes to build and offer, such as `["firecracker", "gvisor"]`. By default all."""
    min_isolation: fields.IsolationClass = Isolation.EMULATED_VM
    """The weakest isolation class that the server offers."""
    # A guest on working KVM answers in well under a second, even on a busy host.
    kvm_probe_s: int = Field(10, ge=1, le=3600)
    """How long a test guest may take before KVM counts as not working."""
    guest_kernel: fields.ResolvedPath | None = None
    """A kernel for virtual machines, in place of Debian's."""
    guest_kernel_modules: fields.ResolvedPath | None = None
    """The directory of the modules for `guest_kernel`."""
    gvisor_dir: fields.ResolvedPath | None = None
    """A directory with gVisor's programs, used instead of a download."""
    gvisor_url: fields.DownloadUrl | None = SecretStr(
        "https://storage.googleapis.com/gvisor/releases/release/20261109.0"
    )
    """The URL that has `ARCH/gvisor.tar.bz2`. If it names the default release, the file must match the pinned
    checksum. `off` disables the download."""
    gvisor_sha512: fields.Sha512 | None = None
    """The checksum of another gVisor release. By default, the `.sha512` file next to the download."""
    firecracker_dir: fields.ResolvedPath | None = None
    """A directory with Firecracker's programs, used instead of a download."""
    firecracker_url: fields.DownloadUrl | None = SecretStr(
        "https://github.com/firecracker-microvm/firecracker/releases/download"
    )
    """The URL that has `vVERSION/firecracker-vVERSION-ARCH.tgz`. `off` disables the download."""
    firecracker_disk_mib_per_s: int = Field(1000, ge=1, le=10**6)
    """The disk bandwidth limit of each Firecracker sandbox."""
    firecracker_disk_iops: int = Field(50_000, ge=1, le=10**9)
    """The disk operation limit of each Firecracker sandbox."""
    firecracker_network_mib_per_s: int = Field(1000, ge=1, le=10**6)
    """The network bandwidth limit of each Firecracker sandbox, in each direction."""

    # --- Storage
    # [Storage](storage.md) explains these.

    object_store: fields.ObjectStoreUrl | None = None
    """A directory, by default `DATA/objects`, or `s3://BUCKET/PREFIX`. If you change it, copy its
    contents."""
    s3_endpoint: fields.Origin | None = None
    """The URL of the S3 service. By default AWS."""
    s3_region: str | None = None
    """The bucket's region. By default Space asks the service."""
    s3_access_key_id: SecretStr | None = None
    """The S3 access key. By default from the `AWS_*` variables or the instance role."""
    s3_secret_access_key: SecretStr | None = None
    """The secret for `s3_access_key_id`."""
    snapshot_cache_mib: int = Field(20_480, ge=0)
    """The size of the host's snapshot cache. A block that snapshots share counts once for each."""
    trusted_template_buckets: fields.Buckets = []
    """Each `s3://BUCKET` or `s3://BUCKET/PREFIX` that templates may be registered from."""

    # --- Host directories
    # [Host directories](host-directories.md#allowing-live-mounts) explains this.

    mount_roots: fields.MountRoots = []
    """The directories in which sandboxes may have live mounts. Each is `PATH` or `PATH:ro`, for operators'
    keys, or `{path = PATH, organization = NAME, read_only = false}`."""

    # --- Templates and ports
    # [Templates and images](templates.md) and [ports](sandboxes.md#ports) explain these.
    # A registry is `HOST` or `HOST:PORT`.

    default_registry: fields.Registry = DOCKER_HUB
    """The registry for image names that have none."""
    registry_mirrors: fields.RegistryMirrors = []
    """URLs of Docker Hub mirrors, tried in order before Docker Hub. They do not get its login."""
    registry_aliases: fields.RegistryAliases = {}
    """Maps a registry to the host to use instead, with the same login. JSON in an environment variable."""
    trusted_registries: fields.Registries = []
    """Registries that may have a private address or use plain HTTP."""
    package_mirrors: fields.PackageMirrors = None
    """`{pip = [URL], npm = [URL], others = [URL]}`, or `"off"`. By default the host's. JSON in an environment
    variable."""
    max_template_mib: int = Field(16_384, ge=1, le=limits.MAX_DISK_MIB)
    """The size limit of an upload, and of a template's unpacked layers."""
    ports_url: fields.PortsUrl | None = None
    """The base URL for sandbox ports, each of which gets a subdomain. By default `http://localhost:PORT`."""

    # --- Egress
    # [Egress](egress.md#for-operators) explains these. In an environment variable, separate list items
    # with commas.

    egress_private_cidr: fields.Networks = []
    """Private ranges that policies may allow."""
    egress_ceiling: fields.Destinations = None
    """If set, no policy can reach a destination outside this list."""
    egress_profiles: dict[str, list[Destination]] = {}
    """Named lists of destinations. JSON in an environment variable."""
    egress_permit_exemptions: bool = False
    """Whether policies may exempt hosts from TLS interception."""
    egress_resolvers: fields.Resolvers = []
    """DNS servers, each `ADDRESS` or `ADDRESS:PORT`. By default those in `/etc/resolv.conf`. `/etc/hosts`
    comes first."""
    egress_ca_file: fields.ResolvedPath | None = None
    """CA certificates to trust for origin servers, in addition to the host's."""
    egress_max_connections: int = Field(256, ge=1, le=100_000)
    """The limit on each sandbox's open connections."""
    egress_log_days: int = Field(30, ge=1, le=36_500)
    """How long the egress log is kept."""
    gateway_processes: int = Field(2, ge=1, le=256)
    """The number of gateway processes that share the sandboxes."""
    gateway_separates_organizations: bool = False
    """Whether each organization gets its own `gateway_processes` processes."""

    # --- HTTP proxy
    # [Behind an HTTP proxy](production.md#behind-an-http-proxy) explains these.

    https_proxy: fields.ProxyUrl | None = None
    """`http://USER:PASSWORD@HOST:PORT`, or `off`. By default the variable `https_proxy` or `HTTPS_PROXY`."""
    http_proxy: fields.ProxyUrl | None = None
    """The proxy for plain HTTP. By default the variable `http_proxy` or `HTTP_PROXY`, or else the HTTPS
    proxy."""
    no_proxy: fields.NoProxyList | None = None
    """Comma-separated names and ranges to connect to directly. By default the variable `no_proxy` or
    `NO_PROXY`."""
    proxy_trusted_destinations: fields.TrustedNames = []
    """Names that the proxy may resolve for sandboxes even if TLS does not verify the origin. `*` means
    all."""

    # --- Clusters
    # [Run a cluster](cluster.md) explains these.
    # The Helm chart sets those that it needs.

    controller: fields.ControllerAddresses = []
    """The addresses (`HOST[:7070]`) at which nodes reach the API servers. Setting it makes a cluster."""
    controller_listen: fields.ControllerAddress | None = None
    """Where this API server listens for nodes. By default `0.0.0.0`, on the first `controller`'s port."""
    node_address: fields.NodeAddress | None = None
    """Where this node listens for API servers. By default its address on the route to the controller, port
    7071."""
    node_lease_s: int = Field(60, ge=3, le=3600)
    """How long a node keeps its sandboxes running without reaching an API server."""
    certificate_s: int = Field(30 * 86_400, ge=10, le=365 * 86_400)
    """How long a cluster certificate is valid."""
    api_role: Annotated[Literal["all", "data"], fields.ANY_CASE] = "all"
    """`data` makes this API server a data plane, which serves only streams and ports."""
    kubernetes_namespace: str | None = None
    """The namespace of the sandboxes' Pods."""
    kubernetes_image: str | None = None
    """The container image of the sandboxes' Pods."""
    kubernetes_worker_account: str | None = None
    """`NAMESPACE:NAME` of the only service account that may join."""
    kubernetes_pod: dict[str, Any] = {}
    """Extra fields for each sandbox Pod's `spec`, such as tolerations. JSON in an environment variable."""
    kubernetes_cpu_share: float = Field(1, gt=0, le=1)
    """Cores requested for each vCPU."""
    kubernetes_schedule_s: int = Field(180, ge=1, le=3600)
    """How long a create waits for its Pod."""

    @property
    def shared(self) -> dict[str, str]:
        """Digests of the settings that a cluster's nodes must agree on."""
        values = self.model_dump(mode="json", include=set(_SHARED))
        return {name: digest_of(value) for name, value in values.items()}

    @property
    def egress_limits(self) -> PolicyLimits:
        profiles = {name.lower(): allow for name, allow in self.egress_profiles.items()}
        mirrors = self.package_mirrors.destinations if self.package_mirrors else []
        profiles = ({PACKAGES_PROFILE: mirrors} if mirrors else {}) | profiles
        return PolicyLimits(
            self.egress_ceiling, self.egress_private_cidr, self.egress_permit_exemptions, profiles, mirrors
        )

    @property
    def proxies(self) -> Proxies:
        https, http = (
            Proxy.parse(url.get_secret_value()) if url else None
            for url in (self.https_proxy, self.http_proxy)
        )
        mirrors = self.package_mirrors.destinations if self.package_mirrors else []
        return Proxies(
            https, http, NoProxy.parse(self.no_proxy or ""), [*self.proxy_trusted_destinations, *mirrors]
        )

    @property
    def tls_files(self) -> tuple[Path, Path] | None:
        certificate, key = self.tls_certificate_file, self.tls_key_file
        return (certificate, key) if certificate and key else None

    @property
    def has_own_database(self) -> bool:
        return not self.database_url and not self.installation.is_joined

    @property
    def e2b_queue_timeout_s(self) -> int:
        return min(self.queue_timeout_s, limits.MAX_E2B_QUEUE_S)

    @property
    def installation(self) -> Installation:
        return Installation(self.data_dir)

    def as_environment(self) -> dict[str, str]:
        """Returns the variables from which a service loads these settings. Secrets are left out."""
        secret = {name for name, value in self if isinstance(value, SecretStr)}
        values = self.model_dump(mode="json", exclude=secret, exclude_none=True)
        return {"SPACE_CONFIG": "/dev/null"} | {
            f"SPACE_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in values.items()
        }

    def proxy_environment(self) -> dict[str, str]:
        """Returns the proxies' URLs, which are secrets, for the services that dial out."""
        urls = {"SPACE_HTTPS_PROXY": self.https_proxy, "SPACE_HTTP_PROXY": self.http_proxy}
        return {name: url.get_secret_value() if url else "off" for name, url in urls.items()}

    @model_validator(mode="after")
    def _check_mount_roots(self) -> Self:
        """The worker keeps its other files from sandboxes itself, but is not told of this one."""
        file = Path(os.environ.get("SPACE_CONFIG") or os.devnull).resolve()
        if file.is_file() and not file.is_relative_to(DEFAULT_CONFIG_FILE.parent):
            for root in self.mount_roots:
                if file.is_relative_to(root.path):
                    raise HostError(f"setting mount_roots: {root.path} holds the settings file {file}")
        return self

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if bool(self.s3_access_key_id) != bool(self.s3_secret_access_key):
            raise HostError("settings s3_access_key_id and s3_secret_access_key: give both, or neither")
        if bool(self.tls_certificate_file) != bool(self.tls_key_file):
            raise HostError("settings tls_certificate_file and tls_key_file: give both, or neither")
        return self
