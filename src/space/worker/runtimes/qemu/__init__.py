from space.worker.runtimes.qemu.runtime import Qemu

__all__ = ["Qemu"]
