"""The scheduler that gives each sandbox a Pod, and leaves the choice of node to Kubernetes."""
