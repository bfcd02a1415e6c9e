"""The types of the settings' values. Each one parses, validates and normalizes what an operator wrote."""

import json
import re
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, IPvAnyAddress, IPvAnyNetwork, SecretStr
from pydantic_settings import NoDecode

from space.model.buckets import Bucket
from space.model.egress.destinations import Destination
from space.model.errors import InvalidRequest
from space.model.host_mounts import MountRoot, normalize_host_path
from space.model.images import registry_of
from space.model.lists import split_at_commas
from space.model.mirrors import URL_PATTERN, Mirrors
from space.model.nodes import CONTROLLER_PORT, NODE_PORT, HostPort
from space.model.proxies import Proxy
from space.model.runtimes import Isolation, runtime_name
from space.model.template import Reference


def _list(value: Any) -> Any:
    """Parses a variable that holds a list, as JSON or with commas."""
    if not isinstance(value, str):
        return value
    is_json = re.match(r"\[(?![0-9a-fA-F]*:)", value)  # Not an IPv6 address in brackets.
    return json.loads(value) if is_json else split_at_commas(value)


def _lower(text: object) -> str:
    return str(text).strip().lower()


_LIST = BeforeValidator(_list)
ANY_CASE = BeforeValidator(_lower)

# --- The server


def _listen_address(address: object) -> object:
    return "127.0.0.1" if str(address).lower() == "localhost" else address


def _origin(url: str) -> str:
    if url and not re.fullmatch(r"(?i)https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", url.strip(), re.ASCII):
        raise ValueError("must look like https://host.example.com, with no user and no path")
    return _lower(url).rstrip("/")


def _template(text: str) -> str:
    try:
        Reference.parse(text)
    except InvalidRequest as error:
        raise ValueError(error.message) from None
    return text


ListenAddress = Annotated[IPvAnyAddress, BeforeValidator(_listen_address)]
Origin = Annotated[str, AfterValidator(_origin)]
TemplateReference = Annotated[str, AfterValidator(_template)]
ResolvedPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
# Links are not resolved: certbot and Kubernetes renew a certificate by pointing a link at a new file.
CertificatePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]

# --- Runtimes


def _runtimes(value: Any) -> Any:
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("[") else value.split(",")
    if value == []:
        raise ValueError("must name at least one runtime")
    return [runtime_name(str(name)) for name in value] if isinstance(value, list) else value


def _runtime_aliases(value: Any) -> Any:
    if isinstance(value, str):
        value = json.loads(value) if value.startswith(("{", "[")) else value.split(",")
    if isinstance(value, list):
        if not all("=" in str(pair) for pair in value):
            raise ValueError("write each alias as ASKED=GIVEN, such as firecracker=qemu")
        value = dict(pair.split("=", 1) for pair in value)
    if isinstance(value, dict):
        return {runtime_name(alias): runtime_name(str(runtime)) for alias, runtime in value.items()}
    return value


def _download_url(url: SecretStr) -> SecretStr | None:
    if not url or (text := url.get_secret_value().strip()).lower() == "off":
        return None
    pattern = r"(?i)https?://([^/@\s]*@)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[!-~]*)?"
    if not re.fullmatch(pattern, text, re.ASCII):
        raise ValueError("must be an http or https URL, or off")
    return SecretStr(text.rstrip("/"))


def _sha512(text: str) -> str:
    if text and not re.fullmatch("[0-9a-f]{128}", text := _lower(text)):
        raise ValueError("must be 128 hexadecimal digits")
    return text


RuntimeName = Annotated[str, AfterValidator(runtime_name)]
RuntimeNames = Annotated[list[str] | None, NoDecode, BeforeValidator(_runtimes)]
RuntimeAliases = Annotated[dict[str, str], NoDecode, BeforeValidator(_runtime_aliases)]
IsolationClass = Annotated[Isolation, BeforeValidator(lambda text: _lower(text).replace("_", "-"))]
DownloadUrl = Annotated[SecretStr, AfterValidator(_download_url)]
Sha512 = Annotated[str, AfterValidator(_sha512)]

# --- Storage


def _object_store(text: str) -> str:
    if "://" not in (text := re.sub("(?i)^file://", "", text.strip())):
        return text and str(Path(text).expanduser().resolve())
    return str(Bucket.parse(text))


def _buckets(urls: list[str]) -> list[str]:
    return [str(Bucket.parse(url if "://" in url else f"s3://{url}")) for url in urls]


ObjectStoreUrl = Annotated[str, AfterValidator(_object_store)]
Buckets = Annotated[list[str], NoDecode, _LIST, AfterValidator(_buckets)]

# --- Host directories


def _mount_root(entry: Any) -> Any:
    if isinstance(entry, str):
        entry = {"path": entry.strip().removesuffix(":ro"), "read_only": entry.strip().endswith(":ro")}
    if not isinstance(entry, dict):
        return entry
    if "path" not in entry or entry.keys() - {"path", "organization", "read_only"}:
        raise ValueError("write each as PATH, PATH:ro, or a table of path, organization and read_only")
    # Links are not resolved: one root may lie in another, where a guest can make them.
    path = normalize_host_path(str(Path(str(entry["path"])).expanduser()))
    organization = entry.get("organization")
    return entry | {"path": path, "organization": None if organization is None else _lower(organization)}


MountRoots = Annotated[list[Annotated[MountRoot, BeforeValidator(_mount_root)]], NoDecode, _LIST]

# --- Templates and ports


def _registry(text: str) -> str:
    if text and not re.fullmatch(r"[a-z0-9.-]+(:\d{1,5})?", text := _lower(text)):
        raise ValueError("write each registry as HOST or HOST:PORT")
    return text


def _registry_aliases(aliases: dict[str, str]) -> dict[str, str]:
    return {registry_of(_registry(name)): _registry(host) for name, host in aliases.items()}


def _registry_mirrors(mirrors: list[str]) -> list[str]:
    urls = [url if "://" in url else f"https://{url}" for url in map(str.strip, mirrors)]
    if any(not re.fullmatch(URL_PATTERN, url) or urlsplit(url).port == 0 for url in urls):
        raise ValueError("write each as https://HOST[:PORT][/PATH], with no login")
    return [url.rstrip("/").removesuffix("/v2") for url in urls]


def _package_mirrors(value: Any) -> Any:
    if isinstance(value, str):
        return {} if _lower(value) == "off" else json.loads(value)
    return value


def _ports_url(url: str) -> str:
    if url and not re.fullmatch(r"(?i)https?://([a-z0-9-]+\.)*[a-z][a-z0-9-]*(:\d{1,5})?/?", url.strip()):
        raise ValueError("must look like https://sandboxes.example.com, with a name and no path")
    return _lower(url).rstrip("/")


Registry = Annotated[str, AfterValidator(_registry)]
Registries = Annotated[list[str], NoDecode, _LIST, AfterValidator(lambda hosts: list(map(_registry, hosts)))]
RegistryAliases = Annotated[dict[str, str], AfterValidator(_registry_aliases)]
RegistryMirrors = Annotated[list[str], NoDecode, _LIST, AfterValidator(_registry_mirrors)]
PackageMirrors = Annotated[Mirrors | None, NoDecode, BeforeValidator(_package_mirrors)]
PortsUrl = Annotated[str, AfterValidator(_ports_url)]

# --- Egress and proxies


def _resolvers(servers: list[str]) -> list[str]:
    for address, _, port in (server.partition(":") for server in servers):
        if IPv4Address(address) and not 0 < int(port or 53) < 65_536:
            raise ValueError("write each as ADDRESS or ADDRESS:PORT")
    return servers


def _proxy_url(url: SecretStr) -> SecretStr | None:
    text = url.get_secret_value()
    return None if _lower(text) in ("", "off") else SecretStr(Proxy.parse(text).url)


def _no_proxy(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _trusted_names(value: Any) -> Any:
    if not isinstance(entries := _list(value), list):
        return entries
    parsed = [entry if entry == "*" else Destination.model_validate(entry) for entry in entries]
    if any(entry != "*" and entry.network for entry in parsed):
        raise ValueError("give names, not addresses")
    return parsed


Networks = Annotated[list[IPvAnyNetwork], NoDecode, _LIST]
Destinations = Annotated[list[Destination] | None, NoDecode, _LIST]
Resolvers = Annotated[list[str], NoDecode, _LIST, AfterValidator(_resolvers)]
ProxyUrl = Annotated[SecretStr, AfterValidator(_proxy_url)]
NoProxyList = Annotated[str, BeforeValidator(_no_proxy)]
TrustedNames = Annotated[list[Destination | Literal["*"]], NoDecode, BeforeValidator(_trusted_names)]

# --- Clusters


def _address(default_port: int, text: str) -> str:
    return text and str(HostPort.parse(text, default_port))


def _controllers(addresses: list[str]) -> list[str]:
    return [str(HostPort.parse(address, CONTROLLER_PORT)) for address in addresses]


ControllerAddress = Annotated[str, AfterValidator(partial(_address, CONTROLLER_PORT))]
ControllerAddresses = Annotated[list[str], NoDecode, _LIST, AfterValidator(_controllers)]
NodeAddress = Annotated[str, AfterValidator(partial(_address, NODE_PORT))]
