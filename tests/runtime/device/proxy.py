"""A link on loopback that a test can cut."""

import select
import socket
import threading


class Proxy:
    """While `cut` it swallows what is sent, as a dead line does. Mending it resets the connections."""

    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.cut = False
        self._peers = {}
        self._closing = False
        self._thread = threading.Thread(target=self._forward)
        self._thread.start()

    def close(self):
        self._closing = True
        self._thread.join()

    def _forward(self):
        was_cut = False
        while not self._closing:
            ready = select.select([self._listener, *self._peers], [], [], 0.02)[0]
            if was_cut and not self.cut:
                self._drop(*self._peers)
            was_cut = self.cut
            for end in ready:
                if end is self._listener:
                    self._accept()
                elif end in self._peers:
                    self._pass_on(end, swallow=was_cut)
        self._drop(*self._peers)
        self._listener.close()

    def _accept(self):
        near = self._listener.accept()[0]
        try:
            far = socket.create_connection(self._target)
        except OSError:
            near.close()
        else:
            self._peers |= {near: far, far: near}

    def _pass_on(self, end, swallow):
        try:
            data = end.recv(65_536)
            if not swallow:
                self._peers[end].sendall(data)
        except OSError:
            data = b""
        if not data:
            self._drop(end, self._peers[end])

    def _drop(self, *ends):
        for end in ends:
            del self._peers[end]
            end.close()
