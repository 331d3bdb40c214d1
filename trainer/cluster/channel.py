"""Messages between two processes, as lines of JSON, with heartbeats. Nothing here ever blocks."""

import json
import socket
import time
from typing import Any

Message = dict[str, Any]

BEAT_SECONDS = 0.5
LONGEST_MESSAGE = 8 << 20


class AwakeClock:
    """Counts only the time in which this process ran: after `scontrol suspend` or a closed lid, nobody is late."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last, 1.0)
        self._last = now
        return self._seconds


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.closed = False
        self.silence = AwakeClock()
        self._inbox, self._outbox = bytearray(), bytearray()
        self._last_beat = time.monotonic()

    def send(self, kind: str, **fields: Any) -> None:
        self._outbox += json.dumps({"kind": kind, **fields}).encode() + b"\n"
        self._flush()

    def poll(self) -> list[Message]:
        """What has arrived. To keep calling this is what tells the other side that this one is alive."""
        if not self._outbox and time.monotonic() - self._last_beat >= BEAT_SECONDS:
            self._outbox += b"\n"
            self._last_beat = time.monotonic()
        self._flush()
        self._fill()
        if b"\n" not in self._inbox:
            return []
        *lines, self._inbox = self._inbox.split(b"\n")
        try:
            messages = [json.loads(line) for line in lines if line]
            if all(isinstance(message, dict) and "kind" in message for message in messages):
                return messages
        except (ValueError, RecursionError):
            pass
        self.close()  # a port scanner, a health probe or another program
        return []

    def close(self) -> None:
        self.closed = True
        self.connection.close()

    def _flush(self) -> None:
        try:
            while self._outbox and not self.closed:
                del self._outbox[: self.connection.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # not closed yet: the other side's last words may still be unread

    def _fill(self) -> None:
        while not self.closed:
            try:
                data = self.connection.recv(1 << 16)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._inbox += data
            self.silence.reset()
            if not data or len(self._inbox) > LONGEST_MESSAGE:
                self.close()
