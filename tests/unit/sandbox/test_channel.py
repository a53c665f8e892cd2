import errno
import socket
import threading

from egressgate.netpolicy.sandbox.backends.channel import hang_up, serve_clients


def test_a_listener_outlasts_a_shortage_and_ends_when_it_is_closed():
    shortages = [OSError(errno.EMFILE, "Too many open files"), RuntimeError("can't start new thread")]

    def start(client):
        with client:
            if shortages:
                raise shortages.pop()
            client.sendall(b"served")

    def ask():
        with socket.create_connection(listener.getsockname(), 10) as client:
            return client.recv(10)

    listener = socket.create_server(("127.0.0.1", 0))
    (thread := threading.Thread(target=serve_clients, args=(listener, start), daemon=True)).start()
    assert [ask(), ask(), ask()] == [b"", b"", b"served"]
    hang_up(listener)
    thread.join(10)
    assert not thread.is_alive()
