"""The Helm chart, linted and rendered. No cluster runs here."""

import base64
import json
import re
import subprocess
from ipaddress import ip_address, ip_network

import pytest
import yaml

from tests.harness.kubernetes import tools
from tests.harness.kubernetes.cluster import CHART
from tools import ROOT

pytestmark = pytest.mark.kubernetes

IMAGE = {"image": {"repository": "example.com/space"}}
BUNDLED = IMAGE | {"database": {"bundled": {"enabled": True}}, "objectStore": {"bundled": {"enabled": True}}}
EXTERNAL = IMAGE | {
    "database": {"url": "postgresql://space:hunter2@example.com/space"},
    "objectStore": {"url": "s3://bucket", "accessKeyId": "id", "secretAccessKey": "hunter2"},
}
TLS = {"tls_certificate_file": "/tls/tls.crt", "tls_key_file": "/tls/tls.key"}
ROLE = {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/space-worker"}
AUTOSCALERS_TAINTS = ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"]
VARIANTS = {
    "bundled": BUNDLED,
    "external": EXTERNAL,
    "data-plane": BUNDLED | {"dataPlane": {"enabled": True}},
    "kind": yaml.safe_load((CHART.parents[1] / "kind/values.yaml").read_text()),
    "eks": yaml.safe_load((CHART.parents[1] / "eks/values.yaml").read_text())
    | IMAGE
    | {"objectStore": {"url": "s3://bucket", "region": "eu-west-1"}},
}
VARIANTS["eks"]["worker"]["serviceAccountAnnotations"] = ROLE


def helm(values, *arguments):
    argv = [tools.helm(), *arguments, CHART, "--namespace=space", "--values=-"]
    return subprocess.run(argv, input=json.dumps(values), text=True, capture_output=True)


def render(values):
    """Objects by kind, and then by name."""
    done = helm(values, "template", "space")
    assert done.returncode == 0, done.stderr
    objects = {}
    for each in filter(None, yaml.safe_load_all(done.stdout)):
        objects.setdefault(each["kind"], {})[each["metadata"]["name"].removeprefix("space-")] = each
    return objects


def pods(objects):
    kinds = ("Deployment", "DaemonSet", "StatefulSet", "Job")
    return {
        name: each["spec"]["template"]["spec"]
        for kind in kinds
        for name, each in objects.get(kind, {}).items()
    }


def variables(pod):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in pod["containers"][0]["env"]}


@pytest.fixture(scope="module", params=VARIANTS)
def objects(request):
    return render(VARIANTS[request.param])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_chart_lints(variant):
    done = helm(VARIANTS[variant], "lint", "--strict")
    assert done.returncode == 0, done.stdout


def test_the_manuals_install_command_renders():
    options = re.findall(r"(?m)^ +(--set\S*) (\S+)", (ROOT / "docs/cluster.md").read_text())
    done = helm({}, "template", "space", *map("=".join, options))
    assert done.returncode == 0, done.stderr


def test_rights_are_exactly_those_needed(objects):
    granted = {
        (subject["name"], binding["metadata"].get("namespace"), resource, verb)
        for kind in ("Role", "ClusterRole")
        for binding in objects[f"{kind}Binding"].values()
        for subject in binding["subjects"]
        for rule in objects[kind][binding["roleRef"]["name"].removeprefix("space-")]["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }
    verbs = ("get", "list", "watch", "create", "patch", "delete")
    assert granted == {
        *(("space-api", "space-sandboxes", "pods", verb) for verb in verbs),
        ("space-api", "space-sandboxes", "namespaces", "get"),
        ("space-api", None, "tokenreviews", "create"),
        ("space-keys", "space", "secrets", "create"),
    }
    assert {name for name, pod in pods(objects).items() if pod["automountServiceAccountToken"]} == {
        "api",
        "keys",
    }


def test_only_the_worker_is_privileged(objects):
    for name, pod in pods(objects).items():
        assert pod["enableServiceLinks"] is False
        assert not pod.get("hostNetwork")
        context = pod["containers"][0]["securityContext"]
        if name == "worker":
            assert context["privileged"]
            assert "SPACE_DATABASE_URL" not in variables(pod)
        else:
            assert pod["securityContext"]["runAsNonRoot"]
            assert context["readOnlyRootFilesystem"]
            assert context["capabilities"] == {"drop": ["ALL"]}
            assert "SPACE_S3_SECRET_ACCESS_KEY" not in variables(pod)
    labels = objects["Namespace"]["sandboxes"]["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"


def test_passwords_are_only_in_secrets():
    objects = render(EXTERNAL)
    assert objects.pop("Secret").keys() == {"database", "migrate", "s3"}
    assert "hunter2" not in json.dumps(objects)


def test_a_migration_needs_nothing_that_the_release_has_yet_to_change():
    def hook(each):
        annotations = each["metadata"]["annotations"]
        return annotations["helm.sh/hook"], int(annotations.get("helm.sh/hook-weight", 0))

    before = render(EXTERNAL)
    after = render(EXTERNAL | {"database": {"url": (url := "postgresql://example.org/space")}})
    source = variables(pods(after)["migrate"])["SPACE_DATABASE_URL"]["secretKeyRef"]
    secret = after["Secret"][source["name"].removeprefix("space-")]
    assert base64.b64decode(secret["data"][source["key"]]).decode() == url
    when = "post-install,pre-upgrade"
    assert (hook(secret), hook(after["Job"]["migrate"])) == ((when, -1), (when, 0))
    assert hook(render(BUNDLED)["Job"]["migrate"]) == ("post-install,post-upgrade", 0)
    assert after["Deployment"] != before["Deployment"]
    assert after["DaemonSet"] == before["DaemonSet"]


def test_an_autoscaler_may_evict_the_servers_and_leaves_the_worker_to_the_end():
    objects = render(VARIANTS["data-plane"])
    for name in ("api", "data-plane"):
        template = objects["Deployment"][name]["spec"]["template"]
        local = ",".join(each["name"] for each in template["spec"]["volumes"] if "emptyDir" in each)
        annotations = template["metadata"]["annotations"]
        assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"] == local
    assert [each["key"] for each in pods(objects)["worker"]["tolerations"]] == AUTOSCALERS_TAINTS
    assert json.loads(variables(pods(objects)["api"])["SPACE_KUBERNETES_POD"]) == {}


def test_sandboxes_admit_nothing_and_reach_only_what_is_public_or_listed():
    values = BUNDLED | {"networkPolicy": {"sandboxEgressCidrs": ["10.9.0.0/24"]}}
    policy = render(values)["NetworkPolicy"]["sandboxes"]
    assert policy["metadata"]["namespace"] == "space-sandboxes"
    addresses, dns = policy["spec"].pop("egress")
    assert policy["spec"] == {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
    assert {port["port"] for port in dns["ports"]} == {53}
    assert [peer["podSelector"]["matchLabels"] for peer in dns["to"]] == [{"k8s-app": "kube-dns"}]

    def reaches(address):
        def is_in(cidr):
            return ip_address(address) in ip_network(cidr)

        blocks = (peer["ipBlock"] for peer in addresses["to"])
        return any(is_in(block["cidr"]) and not any(map(is_in, block.get("except", []))) for block in blocks)

    assert all(map(reaches, ["11.22.0.10", "10.9.0.10"]))
    assert not any(
        map(reaches, ["10.8.0.1", "172.16.0.1", "192.168.0.1", "169.254.0.1", "100.64.0.1", "::1"])
    )


@pytest.mark.parametrize(("variant", "extra"), [("bundled", set()), ("data-plane", {"data-plane"})])
def test_each_internal_port_admits_only_its_callers(variant, extra):
    def component(selector):
        return selector["matchLabels"]["app.kubernetes.io/component"]

    admitted = {
        (component(policy["spec"]["podSelector"]), port["port"]): "from" not in rule
        or {component(peer["podSelector"]) for peer in rule["from"]}
        for policy in render(VARIANTS[variant])["NetworkPolicy"].values()
        for rule in policy["spec"].get("ingress", [])
        for port in rule["ports"]
    }
    assert admitted == {
        **{(name, 8080): True for name in {"api"} | extra},
        ("api", 7070): {"worker"} | extra,
        ("worker", 7071): {"api"} | extra,
        ("postgres", 5432): {"api", "migrate"} | extra,
        ("s3", 9000): {"worker"},
    }


def test_the_data_plane_has_no_authority():
    pod = pods(render(VARIANTS["data-plane"]))["data-plane"]
    assert variables(pod)["SPACE_API_ROLE"] == "data"
    assert [source["secret"] for source in pod["volumes"][0]["projected"]["sources"]] == [
        {"name": "space-keys", "items": [{"key": "secrets.json", "path": "secrets.json"}]},
        {"name": "space-data-plane"},
    ]


def test_on_eks_sandboxes_follow_the_workers_which_alone_have_a_role():
    objects = render(VARIANTS["eks"])
    api, worker = pods(objects)["api"], pods(objects)["worker"]
    placement = {name: VARIANTS["eks"]["worker"][name] for name in ("nodeSelector", "tolerations")}
    assert json.loads(variables(api)["SPACE_KUBERNETES_POD"]) == placement
    assert worker["nodeSelector"] == placement["nodeSelector"]
    assert [each["key"] for each in worker["tolerations"]] == ["space/role", *AUTOSCALERS_TAINTS]
    assert "SPACE_S3_ACCESS_KEY_ID" not in variables(worker)
    accounts = objects["ServiceAccount"]
    assert [name for name in accounts if accounts[name]["metadata"].get("annotations") == ROLE] == ["worker"]


def test_settings_become_variables_and_a_change_replaces_the_pods():
    settings = {"pool_size": 0, "snapshot_cache_mib": 2_000_000, "runtimes": ["gvisor"], "runtime": "gvisor"}
    before, after = render(EXTERNAL), render(EXTERNAL | {"settings": settings})
    assert after["ConfigMap"]["settings"]["data"] == {
        "SPACE_OBJECT_STORE": "s3://bucket",
        "SPACE_POOL_SIZE": "0",
        "SPACE_SNAPSHOT_CACHE_MIB": "2000000",
        "SPACE_RUNTIMES": '["gvisor"]',
        "SPACE_RUNTIME": "gvisor",
    }
    for kind, name in (("Deployment", "api"), ("DaemonSet", "worker")):
        assert before[kind][name]["spec"]["template"] != after[kind][name]["spec"]["template"]


@pytest.mark.parametrize(("settings", "scheme"), [({}, "HTTP"), (TLS, "HTTPS")])
def test_probes_speak_what_the_api_does(settings, scheme):
    [api] = pods(render(EXTERNAL | {"settings": settings}))["api"]["containers"]
    kinds = ("startup", "readiness", "liveness")
    assert {api[f"{kind}Probe"]["httpGet"]["scheme"] for kind in kinds} == {scheme}


def test_the_wait_for_a_pod_and_more_of_its_spec_can_be_set():
    placement, more = {"nodeSelector": {"role": "sandboxes"}}, {"terminationGracePeriodSeconds": 900}
    settings = {"kubernetes_schedule_s": 600, "kubernetes_pod": more}
    objects = render(EXTERNAL | {"worker": placement, "settings": settings})
    assert objects["ConfigMap"]["settings"]["data"]["SPACE_KUBERNETES_SCHEDULE_S"] == "600"
    assert json.loads(variables(pods(objects)["api"])["SPACE_KUBERNETES_POD"]) == placement | more


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"image": {}}, "set image.repository"),
        ({"database": {}}, "exactly one of database.url"),
        ({"database": EXTERNAL["database"] | BUNDLED["database"]}, "exactly one of database.url"),
        ({"objectStore": {}}, "exactly one of objectStore.url"),
        ({"objectStore": {"url": "s3://bucket", "accessKeyId": "id"}}, "or neither"),
        ({"sandboxes": {"namespace": "space"}}, "must not be the release's own"),
        (
            {"settings": {"database_url": "postgresql://example.com"}},
            "settings.database_url is set by the chart",
        ),
        ({"settings": {"kubernetes_image": "other"}}, "settings.kubernetes_image is set by the chart"),
        ({"settings": {"kubernetes_pod": {"tolerations": []}}}, "pod.tolerations is set by the chart"),
        ({"sandboxes": {"cpuShare": 2}}, "cpuShare"),
        ({"worker": {"tolerations": [{"operator": "Exists"}]}}, "being drained"),
        ({"wroker": {}}, "wroker"),
    ],
)
def test_wrong_values_are_explained(change, complaint):
    done = helm(EXTERNAL | change, "template", "space")
    assert done.returncode
    assert complaint in done.stderr


def test_telemetrys_variables_reach_those_that_export_and_headers_stay_out_of_the_config_map():
    given = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.example.com",
        "OTEL_METRIC_EXPORT_INTERVAL": 3600000,
    }
    objects = render(VARIANTS["data-plane"] | {"telemetry": {"variables": given, "existingSecret": "otlp"}})
    assert {name: objects["ConfigMap"]["settings"]["data"][name] for name in given} == {
        name: str(value) for name, value in given.items()
    }
    containers = {name: pod["containers"][0] for name, pod in pods(objects).items()}
    secret = {"secretRef": {"name": "otlp"}}
    holders = {name for name, each in containers.items() if secret in each.get("envFrom", ())}
    assert holders == {"api", "data-plane", "worker"}
    assert containers["api"]["readinessProbe"]["httpGet"]["path"] == "/readyz"
    refused = helm(
        BUNDLED | {"telemetry": {"variables": {"OTEL_EXPORTER_OTLP_HEADERS": "a=b"}}}, "template", "space"
    )
    assert "telemetry.existingSecret" in refused.stderr


def test_a_proxys_login_is_kept_out_of_the_config_map():
    refused = helm(
        BUNDLED | {"settings": {"https_proxy": "http://me:hunter2@proxy:3128"}}, "template", "space"
    )
    assert "https_proxy holds a login" in refused.stderr
    assert "hunter2" not in refused.stderr + refused.stdout
