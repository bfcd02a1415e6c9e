image:
  # Required: where you pushed what deploy/build-image made, such as registry.example.com/space.
  repository: ""
  # By default the chart's appVersion. Quote one that looks like a number, or give it with --set-string.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. Each must exist in the sandboxes' namespace too.
  pullSecrets: []

# Settings for the api and the workers alike, by their names in docs/configuration.md, such as
# `pool_size: 4` or `runtimes: [gvisor]`. They go in a ConfigMap: give secret ones through extraEnv.
settings: {}

# OpenTelemetry's standard variables, for the api, the data plane and the workers. See docs/monitoring.md.
telemetry:
  # Such as `OTEL_EXPORTER_OTLP_ENDPOINT: http://collector.example.com:4318`. They go in a ConfigMap.
  variables: {}
  # A Secret whose keys are more of them: OTEL_EXPORTER_OTLP_HEADERS belongs there.
  existingSecret: ""

keys:
  # A Job makes those of these Secrets that do not exist. They outlive the release, since what is in the
  # database cannot be read without them. Turn it off to bring your own:
  #   PREFIX-keys        secrets.json, cluster.pem, authority.pem
  #   PREFIX-api-key     api-key
  #   PREFIX-node        invitation
  #   PREFIX-data-plane  invitation
  #   PREFIX-passwords   database, s3-key-id, s3-secret-key (URL-safe; only for the bundled stores)
  generate: true
  # By default the release's name, with -space added unless it has that word.
  prefix: ""

# Choose one of url, existingSecret and bundled.
database:
  # Helm keeps values in the release's record, so prefer existingSecret.
  url: ""
  # A Secret that holds the URL.
  existingSecret: ""
  existingSecretKey: url
  # One PostgreSQL with no replica and no backup, for local clusters.
  bundled:
    enabled: false
    image: postgres:17.11@sha256:ff87138949ad9a46f32ff23bd6852b52ce024a13dffe9b4087be98292cdd3b4f
    size: 8Gi
    storageClassName: ""
    resources:
      requests: {cpu: 100m, memory: 256Mi}

# Choose url or bundled.
objectStore:
  # s3://BUCKET or s3://BUCKET/PREFIX
  url: ""
  # Empty for Amazon's own.
  endpoint: ""
  region: ""
  # Only workers get credentials. With none here they use AWS_* variables, such as those that an IAM role in
  # worker.serviceAccountAnnotations brings.
  # A Secret with the keys s3-key-id and s3-secret-key.
  existingSecret: ""
  accessKeyId: ""
  secretAccessKey: ""
  # One Versity S3 Gateway, for local clusters. Its volume must support extended attributes.
  bundled:
    enabled: false
    image: versity/versitygw:v1.8.0@sha256:30292fc2eeacc67a36993b01f7a7a5e3361a19cced0e80c1d71cfa2a4b0a2499
    size: 50Gi
    storageClassName: ""
    resources:
      requests: {cpu: 100m, memory: 128Mi}

api:
  replicas: 2
  # Plain HTTP. Put your own TLS in front of it, or mount a certificate with extraVolumes and name it
  # in settings.tls_certificate_file and settings.tls_key_file.
  service:
    type: ClusterIP
    port: 8080
    clusterIP: ""
    nodePort: null
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  # The Jobs follow these two.
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  # The data plane and the migration get these three as well.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# The api's mutual-TLS port has a Service of its own, so that exposing the api does not expose it.
controller:
  # With a fixed address, nodes use it instead of the Service's name, and need no cluster DNS.
  clusterIP: ""

# Serves commands, files and ports apart from management, with no rights in Kubernetes.
dataPlane:
  enabled: false
  replicas: 2
  service:
    type: ClusterIP
    port: 8080
    clusterIP: ""
    nodePort: null
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

# One privileged Pod on each node that runs sandboxes. It keeps its files in the node's /var/lib/space, so a
# node can serve only one release.
worker:
  # Sandboxes' Pods follow these two, so a toleration must name its key.
  nodeSelector: {}
  tolerations: []
  # For the worker and the gateway; each sandbox is charged to its own Pod.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  # By default the chart makes a class, just below those of Kubernetes' own components.
  priorityClassName: ""
  # How many nodes an upgrade restarts at once. Their sandboxes keep running.
  maxUnavailable: 1
  serviceAccountAnnotations: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

sandboxes:
  # The chart makes it, and removes it with the release. By default the release's namespace and -sandboxes.
  namespace: ""
  # Cores requested for each vCPU, at most 1. Below 1, sandboxes share cores.
  cpuShare: 1
  priorityClassName: ""
  # A ResourceQuota's `hard`, such as {pods: 500, requests.memory: 1Ti}.
  quota: {}

# These take effect only where the cluster's network enforces them.
networkPolicy:
  enabled: true
  # What sandboxes may reach besides public IPv4 and cluster DNS. To open a private range, list it here and
  # in settings.egress_private_cidr.
  sandboxEgressCidrs: []
  # Peers that are the cluster's DNS.
  dns:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: kube-system}
      podSelector:
        matchLabels: {k8s-app: kube-dns}
  # Peers that may reach the HTTP port of the api and the data plane. Empty admits all.
  clients: []
