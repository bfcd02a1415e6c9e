# `tofu output -raw values` has the bucket and the workers' role. Set image.repository too.
database:
  existingSecret: space-database
api:
  nodeSelector: {space/role: services}
dataPlane:
  nodeSelector: {space/role: services}
worker:
  nodeSelector: {space/role: sandboxes}
  tolerations:
    - {key: space/role, value: sandboxes, effect: NoSchedule}
  resources:
    requests: {cpu: "4", memory: 8Gi}
settings:
  # A node without KVM should fail, not fall back.
  min_isolation: hardware-vm
