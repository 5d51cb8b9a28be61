import socket
from contextlib import ExitStack

import pytest

from tests.support.ports import reserve_port


def test_reserved_port_with_inherited_sockets_refuses_connections_until_bound(monkeypatch):
    close_socket = socket.socket.close
    with ExitStack() as copies:

        def copy_and_close(original):  # A forked process holds such a copy until `exec`.
            copies.enter_context(original.dup())
            close_socket(original)

        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "close", copy_and_close)
            address = "127.0.0.1", reserve_port()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.create_server(address), socket.create_connection(address) as client:
            assert client.getpeername() == address
