"""Port allocation. This module does not import pytest, so that scripts can use it."""

import socket


def reserve_port():
    """Return a port for a subprocess to bind. A connection in TIME_WAIT keeps the kernel from reassigning it.

    The port is the connection's client side, so it never listens. A process that another thread forks holds a copy of
    every socket until `exec`, and a copied listener would accept a startup probe in place of the subprocess.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        client.bind(("127.0.0.1", 0))
        client.connect(listener.getsockname())
        with listener.accept()[0] as peer:
            client.shutdown(socket.SHUT_WR)  # The side that sends the first FIN enters TIME_WAIT.
            peer.recv(1)
        return client.getsockname()[1]
