"""The one process of a sandbox's Pod. It gives the gateway sockets that belong to the Pod's network.

It runs as a script with no packages, so that it takes a few megabytes.
"""

import _thread
import signal
import socket

# Abstract, so only a process in the Pod's network can reach it, and the Pod needs no volume.
ADDRESS = "\0space-shim"


def serve(gateway: socket.socket) -> None:
    with gateway:
        try:
            while gateway.recv(1):
                with socket.socket(socket.AF_INET, socket.SOCK_STREAM) as made:
                    socket.send_fds(gateway, [b"!"], [made.fileno()])
        except ConnectionError:
            return


if __name__ == "__main__":
    # An eviction must leave time to suspend the sandbox. The controller then deletes the Pod at once.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(ADDRESS)
    listener.listen()
    while True:
        _thread.start_new_thread(serve, (listener.accept()[0],))
