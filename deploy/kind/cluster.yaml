# Kind's nodes are privileged containers, so they have /dev/kvm if the host does.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: space
nodes:
  - role: control-plane
  - role: worker
  - role: worker
