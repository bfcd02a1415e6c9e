from space.worker.runtimes.gvisor.runtime import Gvisor

__all__ = ["Gvisor"]
