from space.worker.runtimes.firecracker.runtime import Firecracker

__all__ = ["Firecracker"]
