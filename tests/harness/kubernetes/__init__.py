"""A real two-node Kubernetes cluster in namespaces of its own, with no route out."""

from tests.harness.kubernetes.cluster import Cluster, running

__all__ = ["Cluster", "running"]
