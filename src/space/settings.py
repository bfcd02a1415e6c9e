"""The server's settings: flags, then `SPACE_*` variables, then the TOML file."""

import difflib
import json
import re
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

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
from space.model import limits
from space.model.buckets import Bucket
from space.model.digests import digest_of
from space.model.egress.destinations import Destination
from space.model.egress.policy import Bounds
from space.model.errors import HostError, InvalidRequest
from space.model.mirrors import Mirrors
from space.model.nodes import CONTROLLER_PORT, NODE_PORT, Address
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
    """Each field is described in docs/configuration.md."""

    model_config = SettingsConfigDict(env_prefix="SPACE_", env_ignore_empty=True, frozen=True)

    data_dir: Path = DEFAULT_DATA_DIR
    cache_dir: Path = Path("/var/cache/space")
    listen: IPvAnyAddress = IPv4Address("127.0.0.1")
    port: int = Field(8080, ge=0, le=65535)
    public_url: str | None = None
    tls_certificate_file: Path | None = None
    tls_key_file: Path | None = None
    requests_per_second: int = Field(1000, ge=1, le=10**6)
    audit_log_days: int = Field(365, ge=1, le=36_500)
    log_format: Literal["text", "json"] = "text"
    database_url: SecretStr | None = None
    debian_mirror: SecretStr | None = None
    runtime: str = "auto"
    runtime_alias: Annotated[dict[str, str], NoDecode] = {}
    runtimes: Annotated[list[str] | None, NoDecode] = None
    min_isolation: Isolation = Isolation.EMULATED_VM
    # A guest on working KVM answers in well under a second, even on a busy host.
    kvm_probe_s: int = Field(10, ge=1, le=3600)
    guest_kernel: Path | None = None
    guest_kernel_modules: Path | None = None
    gvisor_dir: Path | None = None
    gvisor_url: SecretStr | None = SecretStr("https://storage.googleapis.com/gvisor/releases/release/latest")
    firecracker_dir: Path | None = None
    firecracker_url: SecretStr | None = SecretStr(
        "https://github.com/firecracker-microvm/firecracker/releases/download"
    )
    firecracker_disk_mib_per_s: int = Field(1000, ge=1, le=10**6)
    firecracker_disk_iops: int = Field(50_000, ge=1, le=10**9)
    firecracker_network_mib_per_s: int = Field(1000, ge=1, le=10**6)
    pool_size: int = Field(2, ge=0, le=limits.MAX_POOL_SIZE)
    pools: list[PoolSetting] = []
    memory_capacity_mib: int | None = Field(None, ge=limits.MIN_MEMORY_MIB)
    disk_reserve_mib: int = Field(1024, ge=0)
    object_store: str | None = None
    s3_endpoint: str | None = None
    s3_region: str | None = None
    s3_access_key_id: SecretStr | None = None
    s3_secret_access_key: SecretStr | None = None
    snapshot_cache_mib: int = Field(20_480, ge=0)
    trusted_template_buckets: Annotated[list[str], NoDecode] = []
    max_template_mib: int = Field(16_384, ge=1, le=limits.MAX_DISK_MIB)
    default_registry: str | None = None
    registry_aliases: dict[str, str] = {}
    trusted_registries: Annotated[list[str], NoDecode] = []
    package_mirrors: Annotated[Mirrors | None, NoDecode] = None
    ports_url: str | None = None
    guest_silence_s: int = Field(30, ge=5, le=3600)
    egress_private_cidr: Annotated[list[IPvAnyNetwork], NoDecode] = []
    egress_ceiling: Annotated[list[Destination] | None, NoDecode] = None
    egress_profiles: dict[str, list[Destination]] = {}
    egress_permit_exemptions: bool = False
    egress_resolvers: Annotated[list[str], NoDecode] = []
    egress_ca_file: Path | None = None
    egress_max_connections: int = Field(256, ge=1, le=100_000)
    egress_log_days: int = Field(30, ge=1, le=36_500)
    gateway_processes: int = Field(2, ge=1, le=256)
    gateway_separates_organizations: bool = False
    controller: Annotated[list[str], NoDecode] = []
    controller_listen: str | None = None
    node_address: str | None = None
    node_lease_s: int = Field(60, ge=3, le=3600)
    certificate_s: int = Field(30 * 86_400, ge=10, le=365 * 86_400)
    api_role: Literal["all", "data"] = "all"
    kubernetes_namespace: str | None = None
    kubernetes_image: str | None = None
    kubernetes_worker_account: str | None = None
    kubernetes_pod: dict[str, Any] = {}
    kubernetes_cpu_share: float = Field(1, gt=0, le=1)
    kubernetes_schedule_s: int = Field(180, ge=1, le=3600)

    @property
    def shared(self) -> dict[str, str]:
        """Digests of those that a cluster's nodes must agree on."""
        values = self.model_dump(mode="json", include=set(_SHARED))
        return {name: digest_of(value) for name, value in values.items()}

    @property
    def egress_bounds(self) -> Bounds:
        profiles = {name.lower(): allow for name, allow in self.egress_profiles.items()}
        mirrors = self.package_mirrors.destinations if self.package_mirrors else []
        profiles = ({PACKAGES_PROFILE: mirrors} if mirrors else {}) | profiles
        return Bounds(
            self.egress_ceiling, self.egress_private_cidr, self.egress_permit_exemptions, profiles, mirrors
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

    @field_validator(
        "data_dir",
        "cache_dir",
        "guest_kernel",
        "guest_kernel_modules",
        "gvisor_dir",
        "firecracker_dir",
        "egress_ca_file",
        "tls_certificate_file",
        "tls_key_file",
    )
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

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
            return {cls._registries(name): cls._registries(host) for name, host in value.items()}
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
        "controller",
        mode="before",
    )
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if isinstance(value, str):
            return (
                json.loads(value)
                if value.startswith("[")
                else re.split(r"\s*,(?![0-9]+(?:,|$))\s*", value.strip())
            )
        return value

    @field_validator("controller")
    @classmethod
    def _controllers(cls, addresses: list[str]) -> list[str]:
        return [str(Address.parse(address, CONTROLLER_PORT)) for address in addresses]

    @field_validator("controller_listen", "node_address")
    @classmethod
    def _address(cls, text: str | None, info: ValidationInfo) -> str | None:
        port = NODE_PORT if info.field_name == "node_address" else CONTROLLER_PORT
        return text and str(Address.parse(text, port))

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
            value = json.loads(value) if value.startswith("{") else value.split(",")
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
        return init_settings, env_settings, InitSettingsSource(settings_cls, read_config())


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
        close = difflib.get_close_matches(name, Settings.model_fields, n=1)
        raise HostError(
            f"unknown setting {name}", hint=f"Did you mean {close[0]}?" if close else ""
        ) from None
