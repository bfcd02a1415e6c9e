"""The server's settings: flags, then `SPACE_*` variables, then the TOML file."""

import json
import os
import re
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    IPvAnyAddress,
    IPvAnyNetwork,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from space.installation import DEFAULT_DATA_DIR, Installation, read_config
from space.model import limits, setting_names
from space.model.buckets import Bucket
from space.model.digests import digest_of
from space.model.egress.destinations import Destination
from space.model.egress.policy import PolicyLimits
from space.model.errors import HostError, InvalidRequest
from space.model.images import DOCKER_HUB, registry_of
from space.model.lists import split_at_commas
from space.model.mirrors import URL_PATTERN, Mirrors
from space.model.nodes import CONTROLLER_PORT, NODE_PORT, HostPort
from space.model.proxies import NoProxy, Proxies, Proxy
from space.model.runtimes import Isolation, runtime_name
from space.model.template import DEFAULT_TEMPLATE, PACKAGES_PROFILE, Reference

# Where snapshots go, and the bounds that each node's gateway enforces.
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

    template: str = DEFAULT_TEMPLATE
    runtime: str | None = None
    vcpu: int | None = Field(None, ge=1, le=limits.MAX_VCPU)
    memory_mib: int | None = Field(None, ge=limits.MIN_MEMORY_MIB, le=limits.MAX_MEMORY_MIB)
    disk_mib: int | None = Field(None, ge=1, le=limits.MAX_DISK_MIB)
    size: int = Field(ge=0, le=limits.MAX_POOL_SIZE)

    @property
    def resources(self) -> dict[str, int]:
        """Those that it does not give are the template's."""
        return self.model_dump(include={"vcpu", "memory_mib", "disk_mib"}, exclude_none=True)

    @field_validator("template")
    @classmethod
    def _is_reference(cls, text: str) -> str:
        try:
            Reference.parse(text)
        except InvalidRequest as error:
            raise ValueError(error.message) from None
        return text


class Settings(BaseSettings):
    """`bin/docs` writes docs/configuration.md from the docstrings and the `# ---` headings."""

    model_config = SettingsConfigDict(env_prefix="SPACE_", env_ignore_empty=True, frozen=True)

    # --- The server

    data_dir: Path = DEFAULT_DATA_DIR
    """All state. Installations with different directories and ports coexist."""
    cache_dir: Path = Path("/var/cache/space")
    """Build results, shared by installations. Safe to delete."""
    listen: IPvAnyAddress = IPv4Address("127.0.0.1")
    """The address of the API and the console. Beyond loopback, use TLS."""
    port: int = Field(8080, ge=0, le=65535)
    """Their port. 0 picks a free one."""
    public_url: str | None = None
    """Where clients reach the server, such as `https://space.example.com`. The console answers to this
    name."""
    tls_certificate_file: Path | None = None
    """A certificate chain in PEM, with which the API serves TLS. A renewed one is used without a restart."""
    tls_key_file: Path | None = None
    """Its private key, in PEM."""
    requests_per_second: int = Field(1000, ge=1, le=10**6)
    """For an organization that has no rate of its own, in each api process."""
    audit_log_days: int = Field(365, ge=1, le=36_500)
    """How long the audit trail of management actions is kept."""
    log_format: Literal["text", "json"] = "text"
    """Of the services' logs."""
    database_url: SecretStr | None = None
    """`postgresql://USER:PASSWORD@HOST:PORT/NAME`. By default the server runs a private PostgreSQL."""
    debian_mirror: SecretStr | None = None
    """Where guest packages come from, by default the host's mirror. It must carry trixie."""
    pool_size: int = Field(2, ge=0, le=limits.MAX_POOL_SIZE)
    """Warm sandboxes of the default template and size."""
    pools: list[PoolSetting] = []
    """More [pools](#pools). As a variable, JSON."""
    memory_capacity_mib: int | None = Field(None, ge=limits.MIN_MEMORY_MIB)
    """Memory for all sandboxes together. By default the host's, less a tenth or 512 MiB."""
    disk_reserve_mib: int = Field(1024, ge=0)
    """Disk that sandboxes must leave free; see [capacity](#capacity)."""
    volume_save_interval_s: int = Field(60, ge=1, le=86_400)
    """How often a writer's changes to a [volume](workspace.md#volumes) are saved to the object store."""
    guest_silence_s: int = Field(30, ge=5, le=3600)
    """How long a guest's kernel may fail to answer before its sandbox fails."""

    # --- Runtimes
    # [Runtimes](runtimes.md) explains the choices.

    runtime: str = "auto"
    """The runtime of a request that names none. `auto` is the strongest, and never an emulated one."""
    runtime_alias: Annotated[dict[str, str], NoDecode] = {}
    """`["firecracker=qemu"]` serves requests for one runtime with another."""
    runtimes: Annotated[list[str] | None, NoDecode] = None
    """`["firecracker", "gvisor"]` builds and offers only these. By default all."""
    min_isolation: Isolation = Isolation.EMULATED_VM
    """The weakest class to accept."""
    # A guest on working KVM answers in well under a second, even on a busy host.
    kvm_probe_s: int = Field(10, ge=1, le=3600)
    """How long a test guest may take before KVM counts as not working."""
    guest_kernel: Path | None = None
    """A kernel for virtual machines, in place of Debian's."""
    guest_kernel_modules: Path | None = None
    """The directory of that kernel's modules."""
    gvisor_dir: Path | None = None
    """A directory with gVisor's programs, used instead of a download."""
    gvisor_url: SecretStr | None = SecretStr(
        "https://storage.googleapis.com/gvisor/releases/release/20261109.0"
    )
    """Has `ARCH/gvisor.tar.bz2`. One that ends as the default does must match a pinned sum. `off` never
    downloads."""
    gvisor_sha512: str | None = None
    """Pins another release. Without it, that is checked only against the `.sha512` beside it."""
    firecracker_dir: Path | None = None
    """A directory with Firecracker's programs, used instead of a download."""
    firecracker_url: SecretStr | None = SecretStr(
        "https://github.com/firecracker-microvm/firecracker/releases/download"
    )
    """Has `vVERSION/firecracker-vVERSION-ARCH.tgz`. `off` never downloads."""
    firecracker_disk_mib_per_s: int = Field(1000, ge=1, le=10**6)
    """For each sandbox."""
    firecracker_disk_iops: int = Field(50_000, ge=1, le=10**9)
    """For each sandbox."""
    firecracker_network_mib_per_s: int = Field(1000, ge=1, le=10**6)
    """For each sandbox, in each direction."""

    # --- Storage
    # [Storage](storage.md) explains these.

    object_store: str | None = None
    """A directory, by default `DATA/objects`, or `s3://BUCKET/PREFIX`. Copy its content when you change
    it."""
    s3_endpoint: str | None = None
    """Where the bucket is. By default at AWS."""
    s3_region: str | None = None
    """The bucket's region. By default `us-east-1`."""
    s3_access_key_id: SecretStr | None = None
    """By default from the `AWS_*` variables, or the instance's role."""
    s3_secret_access_key: SecretStr | None = None
    """Goes with `s3_access_key_id`."""
    snapshot_cache_mib: int = Field(20_480, ge=0)
    """Snapshots kept on the host. Blocks that clones share count for each."""
    trusted_template_buckets: Annotated[list[str], NoDecode] = []
    """Each `s3://BUCKET` or `s3://BUCKET/PREFIX` that templates may be registered from."""

    # --- Templates and ports
    # [Templates](templates.md), [images](images.md) and [workspace](workspace.md#ports) explain these.
    # A registry is `HOST` or `HOST:PORT`.

    default_registry: str = DOCKER_HUB
    """For an image whose name has none."""
    registry_mirrors: Annotated[list[str], NoDecode] = []
    """URLs of Docker Hub's mirrors, tried in order before the Hub. They do not get its login."""
    registry_aliases: dict[str, str] = {}
    """A table of the host to ask in each registry's place, with its login. As a variable, JSON."""
    trusted_registries: Annotated[list[str], NoDecode] = []
    """These may be at any address, and may speak plain HTTP."""
    package_mirrors: Annotated[Mirrors | None, NoDecode] = None
    """`{pip = [URL], npm = [URL], others = [URL]}`, or `"off"`. By default the host's. As a variable,
    JSON."""
    max_template_mib: int = Field(16_384, ge=1, le=limits.MAX_DISK_MIB)
    """For an upload, and for a template's unpacked layers."""
    ports_url: str | None = None
    """A port's URL is one label below this. By default `http://localhost:PORT`."""

    # --- Egress
    # [Egress](egress.md#for-operators) explains these. As a variable, a list is separated by commas.

    egress_private_cidr: Annotated[list[IPvAnyNetwork], NoDecode] = []
    """Private ranges that policies may allow."""
    egress_ceiling: Annotated[list[Destination] | None, NoDecode] = None
    """Destinations beyond which no policy reaches."""
    egress_profiles: dict[str, list[Destination]] = {}
    """Named lists of destinations. As a variable, JSON."""
    egress_permit_exemptions: bool = False
    """Whether policies may pass TLS through unread."""
    egress_resolvers: Annotated[list[str], NoDecode] = []
    """Each `ADDRESS` or `ADDRESS:PORT`. By default those of `/etc/resolv.conf`. `/etc/hosts` comes first."""
    egress_ca_file: Path | None = None
    """Authorities to trust for origins, beside the host's."""
    egress_max_connections: int = Field(256, ge=1, le=100_000)
    """For each sandbox."""
    egress_log_days: int = Field(30, ge=1, le=36_500)
    """How long the egress log is kept."""
    gateway_processes: int = Field(2, ge=1, le=256)
    """How many share the sandboxes."""
    gateway_separates_organizations: bool = False
    """Gives each organization that many of its own."""

    # --- A company's proxy
    # [Behind a proxy](proxy.md) explains these.

    https_proxy: SecretStr | None = None
    """`http://USER:PASSWORD@HOST:PORT`, or `off`. By default the variable `https_proxy` or `HTTPS_PROXY`."""
    http_proxy: SecretStr | None = None
    """The same for plain HTTP. By default `http_proxy` or `HTTP_PROXY`, or else the one above."""
    no_proxy: str | None = None
    """Names and ranges to dial directly, with commas. By default `no_proxy` or `NO_PROXY`."""
    proxy_trusted_destinations: Annotated[list[Destination | Literal["*"]], NoDecode] = []
    """Names that sandboxes may reach wherever the proxy finds them, with no proof by TLS. `*` is all."""

    # --- Clusters
    # [Several hosts](cluster.md) and [Kubernetes](kubernetes.md) explain these.
    # The chart sets those that it needs.

    controller: Annotated[list[str], NoDecode] = []
    """Each `HOST[:7070]` at which nodes reach an api. With any, this is a cluster."""
    controller_listen: str | None = None
    """Where this api listens for nodes. By default `0.0.0.0`, and the first controller's port."""
    node_address: str | None = None
    """Where this node listens, and apis reach it. By default the address that leads to the controller, port
    7071."""
    node_lease_s: int = Field(60, ge=3, le=3600)
    """How long a node runs its sandboxes without hearing from an api."""
    certificate_s: int = Field(30 * 86_400, ge=10, le=365 * 86_400)
    """How long a member's certificate lasts."""
    api_role: Literal["all", "data"] = "all"
    """`data` serves only streams and ports."""
    kubernetes_namespace: str | None = None
    """Of the sandboxes' Pods."""
    kubernetes_image: str | None = None
    """Of the sandboxes' Pods."""
    kubernetes_worker_account: str | None = None
    """`NAMESPACE:NAME` of the only service account that may join."""
    kubernetes_pod: dict[str, Any] = {}
    """More of each Pod's `spec`, such as tolerations. As a variable, JSON."""
    kubernetes_cpu_share: float = Field(1, gt=0, le=1)
    """Cores requested for each vCPU."""
    kubernetes_schedule_s: int = Field(180, ge=1, le=3600)
    """How long a create waits for its Pod."""

    @property
    def shared(self) -> dict[str, str]:
        """Digests of those that a cluster's nodes must agree on."""
        values = self.model_dump(mode="json", include=set(_SHARED))
        return {name: digest_of(value) for name, value in values.items()}

    @property
    def egress_bounds(self) -> PolicyLimits:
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
    def installation(self) -> Installation:
        return Installation(self.data_dir)

    def as_environment(self) -> dict[str, str]:
        """Variables from which a service loads these settings, less the secret ones."""
        secret = {name for name, value in self if isinstance(value, SecretStr)}
        values = self.model_dump(mode="json", exclude=secret, exclude_none=True)
        return {"SPACE_CONFIG": "/dev/null"} | {
            f"SPACE_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in values.items()
        }

    def proxy_environment(self) -> dict[str, str]:
        """What `as_environment` leaves out, for the services that dial out."""
        urls = {"SPACE_HTTPS_PROXY": self.https_proxy, "SPACE_HTTP_PROXY": self.http_proxy}
        return {name: url.get_secret_value() if url else "off" for name, url in urls.items()}

    @model_validator(mode="before")
    @classmethod
    def _usual_proxy_variables(cls, given: dict[str, Any]) -> dict[str, Any]:
        names = ("https_proxy", "http_proxy", "no_proxy")
        usual = {name: os.environ.get(name) or os.environ.get(name.upper()) for name in names}
        values = {name: value for name, value in usual.items() if value} | given
        # Debian's mirrors speak plain HTTP, and many hosts set only HTTPS_PROXY.
        return {"http_proxy": values.get("https_proxy")} | values

    @field_validator("https_proxy", "http_proxy")
    @classmethod
    def _proxy(cls, url: SecretStr | None) -> SecretStr | None:
        if not url or (text := url.get_secret_value().strip()).lower() in ("", "off"):
            return None
        return SecretStr(Proxy.parse(text).url)

    @field_validator("no_proxy", mode="before")
    @classmethod
    def _no_proxy(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list) else value

    @field_validator("proxy_trusted_destinations", mode="before")
    @classmethod
    def _trusted_names(cls, value: Any) -> Any:
        if not isinstance(entries := cls._listed(value), list):
            return entries
        parsed = [entry if entry == "*" else Destination.model_validate(entry) for entry in entries]
        if any(entry != "*" and entry.network for entry in parsed):
            raise ValueError("give names, not addresses")
        return parsed

    @field_validator("registry_mirrors")
    @classmethod
    def _registry_mirrors(cls, mirrors: list[str]) -> list[str]:
        urls = [url if "://" in url else f"https://{url}" for url in map(str.strip, mirrors)]
        for url in urls:
            if not re.fullmatch(URL_PATTERN, url) or urlsplit(url).port == 0:
                raise ValueError("write each as https://HOST[:PORT][/PATH], with no login")
        return [url.rstrip("/").removesuffix("/v2") for url in urls]

    @field_validator(
        "data_dir",
        "cache_dir",
        "guest_kernel",
        "guest_kernel_modules",
        "gvisor_dir",
        "firecracker_dir",
        "egress_ca_file",
    )
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    @field_validator("tls_certificate_file", "tls_key_file")
    @classmethod
    def _through_links(cls, path: Path | None) -> Path | None:
        """Certbot and Kubernetes renew a certificate by pointing a link at a new file."""
        return path and path.expanduser().absolute()

    @field_validator("gvisor_url", "firecracker_url")
    @classmethod
    def _url_or_off(cls, url: SecretStr | None) -> SecretStr | None:
        if not url or (text := url.get_secret_value().strip()).lower() == "off":
            return None
        if not re.fullmatch(
            r"(?i)https?://([^/@\s]*@)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[!-~]*)?", text, re.ASCII
        ):
            raise ValueError("must be an http or https URL, or off")
        return SecretStr(text.rstrip("/"))

    @field_validator("gvisor_sha512")
    @classmethod
    def _sha512(cls, text: str | None) -> str | None:
        if text and not re.fullmatch("[0-9a-f]{128}", text := text.strip().lower()):
            raise ValueError("must be 128 hexadecimal digits")
        return text

    @field_validator("object_store")
    @classmethod
    def _object_store(cls, text: str | None) -> str | None:
        if not text or "://" not in (text := re.sub("(?i)^file://", "", text.strip())):
            return text and str(Path(text).expanduser().resolve())
        return str(Bucket.parse(text))

    @field_validator("trusted_template_buckets")
    @classmethod
    def _buckets(cls, urls: list[str]) -> list[str]:
        return [str(Bucket.parse(url if "://" in url else f"s3://{url}")) for url in urls]

    @field_validator("s3_endpoint", "public_url")
    @classmethod
    def _endpoint(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(
            r"(?i)https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", url.strip(), re.ASCII
        ):
            raise ValueError("must look like https://host.example.com, with no user and no path")
        return url and url.strip().lower().rstrip("/")

    @field_validator("ports_url")
    @classmethod
    def _ports_url(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"(?i)https?://([a-z0-9-]+\.)*[a-z][a-z0-9-]*(:\d{1,5})?/?", url.strip()):
            raise ValueError("must look like https://sandboxes.example.com, with a name and no path")
        return url and url.strip().lower().rstrip("/")

    @field_validator("default_registry", "trusted_registries", "registry_aliases")
    @classmethod
    def _registries(cls, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(cls._registries, value))
        if isinstance(value, dict):
            return {registry_of(cls._registries(name)): cls._registries(host) for name, host in value.items()}
        if value and not re.fullmatch(r"[a-z0-9.-]+(:\d{1,5})?", value := value.strip().lower()):
            raise ValueError("write each registry as HOST or HOST:PORT")
        return value

    @field_validator("package_mirrors", mode="before")
    @classmethod
    def _mirrors(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {} if value.strip().lower() == "off" else json.loads(value)
        return value

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if bool(self.s3_access_key_id) != bool(self.s3_secret_access_key):
            raise HostError("settings s3_access_key_id and s3_secret_access_key: give both, or neither")
        if bool(self.tls_certificate_file) != bool(self.tls_key_file):
            raise HostError("settings tls_certificate_file and tls_key_file: give both, or neither")
        return self

    @field_validator(
        "egress_private_cidr",
        "egress_ceiling",
        "egress_resolvers",
        "trusted_template_buckets",
        "trusted_registries",
        "registry_mirrors",
        "controller",
        mode="before",
    )
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if isinstance(value, str):
            return (
                json.loads(value)
                if re.match(r"\[(?![0-9a-fA-F]*:)", value)  # Not an IPv6 address in brackets.
                else split_at_commas(value)
            )
        return value

    @field_validator("controller")
    @classmethod
    def _controllers(cls, addresses: list[str]) -> list[str]:
        return [str(HostPort.parse(address, CONTROLLER_PORT)) for address in addresses]

    @field_validator("controller_listen", "node_address")
    @classmethod
    def _address(cls, text: str | None, info: ValidationInfo) -> str | None:
        port = NODE_PORT if info.field_name == "node_address" else CONTROLLER_PORT
        return text and str(HostPort.parse(text, port))

    @field_validator("api_role", "log_format", mode="before")
    @classmethod
    def _word(cls, text: object) -> str:
        return str(text).strip().lower()

    @field_validator("egress_resolvers")
    @classmethod
    def _resolvers(cls, servers: list[str]) -> list[str]:
        for address, _, port in (server.partition(":") for server in servers):
            if IPv4Address(address) and not 0 < int(port or 53) < 65_536:
                raise ValueError("write each as ADDRESS or ADDRESS:PORT")
        return servers

    @field_validator("min_isolation", mode="before")
    @classmethod
    def _isolation(cls, text: object) -> str:
        return str(text).strip().lower().replace("_", "-")

    @field_validator("runtimes", mode="before")
    @classmethod
    def _runtimes(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = json.loads(value) if value.startswith("[") else value.split(",")
        if value == []:
            raise ValueError("must name at least one runtime")
        return [runtime_name(str(name)) for name in value] if isinstance(value, list) else value

    @field_validator("listen", mode="before")
    @classmethod
    def _localhost(cls, address: object) -> object:
        return "127.0.0.1" if str(address).lower() == "localhost" else address

    @field_validator("runtime")
    @classmethod
    def _runtime(cls, text: str) -> str:
        return runtime_name(text)

    @field_validator("runtime_alias", mode="before")
    @classmethod
    def _aliases(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = json.loads(value) if value.startswith(("{", "[")) else value.split(",")
        if isinstance(value, list):
            if not all("=" in str(pair) for pair in value):
                raise ValueError("write each alias as ASKED=GIVEN, such as firecracker=qemu")
            value = dict(pair.split("=", 1) for pair in value)
        if isinstance(value, dict):
            return {runtime_name(asked): runtime_name(str(given)) for asked, given in value.items()}
        return value

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        setting_names.check_file(file := read_config(), cls.model_fields)
        setting_names.check_variables(os.environ, cls.model_fields)
        return init_settings, env_settings, InitSettingsSource(settings_cls, file)


def load_settings(**flags: Any) -> Settings:
    """The settings in force. A flag that is None was not given."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except SettingsError as error:
        raise HostError(f"{error}: it must be JSON") from None
    except ValidationError as invalid:
        # Only the name and the rule: the value may be a password.
        problem = invalid.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] != "extra_forbidden":
            raise HostError(f"setting {name}: {problem['msg'].removeprefix('Value error, ')}") from None
        raise HostError(f"unknown setting {name}") from None
