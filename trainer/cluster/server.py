"""The leading launcher's view of all launchers: who has come, whether they agree, who is lost, and why the job ended.

Every launcher, the leader too, holds one connection to the server:

    launcher -> server                        server -> launcher
                                              greeting   which job meets here
    hello   its place, and the job's shape    waiting    who is missing; then `joined`, or `refused`
    agree   facts that all must share         agreed     the leader's note, once all have sent equal facts
    stop    a signal arrived                  stop       to all
    abort   a worker failed                   abort      to all, also at the first outcome that is not orderly
    end     its outcome                       verdict    the job's cause, once every launcher has ended or is lost
"""

import contextlib
import resource
import socket
from dataclasses import dataclass
from typing import Any

from . import network
from .channel import AwakeClock, Channel, Message
from .outcome import CONTINUE, Kind, Outcome, cause_among
from .placement import Placement

LINGER_SECONDS = 20
"""How long a job that has already failed waits for late nodes, only to tell them."""


@dataclass
class Peer:
    channel: Channel
    host: str
    facts: dict[str, Any] | None = None
    note: Any = None
    stage: int = 0
    """How many of the two rounds of `end` it has reached."""
    answered: int = 0


class RendezvousServer:
    def __init__(
        self, listener: socket.socket, placement: Placement, key: str, join_timeout: float, peer_timeout: float
    ) -> None:
        _allow_connections(len(placement.launcher_nodes))
        listener.listen(4096)
        listener.setblocking(False)
        self.listener, self.placement, self.key = listener, placement, key
        self.deadline, self.peer_timeout = join_timeout, peer_timeout
        self.nodes = placement.launcher_nodes
        self.clock = AwakeClock()
        self.unregistered: list[Channel] = []
        self.peers: dict[int, Peer] = {}
        self.outcomes: list[Outcome] = []
        self.is_open = True
        self.aborted = self.stopping = False
        self._next_notice = 2.0

    def poll(self) -> None:
        self._admit()
        for launcher, peer in list(self.peers.items()):
            for message in peer.channel.poll():
                self._handle(peer, message)
            if peer.channel.closed or peer.channel.silence.read() > self.peer_timeout:
                self._lose(launcher, peer)
        if self.is_open:
            self._check_arrivals()
        elif not self.aborted:
            self._compare()
        self._send_verdict()

    def close(self) -> None:
        self.listener.close()
        for channel in (*self.unregistered, *(peer.channel for peer in self.peers.values())):
            channel.poll()  # closing with heartbeats unread would reset the connection, and could lose the verdict
            channel.close()

    def _admit(self) -> None:
        while True:
            try:
                channel = Channel(self.listener.accept()[0])
            except OSError:
                break
            channel.send("greeting", key=self.key, open=self.is_open)
            self.unregistered.append(channel)
        for channel in list(self.unregistered):
            messages = channel.poll()
            if messages or channel.closed or channel.silence.read() > self.peer_timeout:
                self.unregistered.remove(channel)
                try:
                    registered = bool(messages) and self._register(channel, *messages)
                except (KeyError, TypeError, ValueError):
                    registered = False
                if not registered:
                    channel.close()

    def _register(self, channel: Channel, hello: Message, *more: Message) -> bool:
        launcher, host, shape = int(hello["launcher"]), str(hello["host"]), str(hello["shape"])
        taken = self.peers.get(launcher)
        if not self.is_open or (taken and taken.host == host and shape == self.placement.shape):
            return False  # a restarted node: it tries again, until its predecessor's place or job is gone
        complaint = ""
        if shape != self.placement.shape:
            complaint = (
                f"{host} expects {shape}, but {socket.gethostname()} expects {self.placement.shape}. "
                "Give all nodes the same version, settings and number of GPUs."
            )
        elif taken:
            complaint = (
                f"{taken.host} and {host} both are node {self.nodes[launcher]}. Give each its own --machine_rank."
            )
        if complaint:
            self._record(Outcome(Kind.BAD_INPUT, complaint))
        if taken or not 0 <= launcher < len(self.nodes):
            channel.send("refused", outcome=Outcome(Kind.BAD_INPUT, complaint).dump())
            return False
        peer = self.peers[launcher] = Peer(channel, host)
        if self.aborted:
            channel.send("abort")
        for message in more:
            self._handle(peer, message)
        return True

    def _handle(self, peer: Peer, message: Message) -> None:
        if message["kind"] == "agree":
            peer.facts, peer.note = message["facts"], message["note"]
        elif message["kind"] == "stop" and not self.stopping:
            self.stopping = True
            self._broadcast("stop", reason=message["reason"])
        elif message["kind"] == "abort":
            self._record(Outcome(Kind.BYSTANDER))
        elif message["kind"] == "end":
            peer.stage = message["stage"]
            self._record(Outcome.load(message["outcome"]))

    def _lose(self, launcher: int, peer: Peer) -> None:
        how = "has gone" if peer.channel.closed else f"has been silent for {self.peer_timeout:g} s"
        peer.channel.close()
        del self.peers[launcher]
        # While the nodes are still meeting, the scheduler may yet send a replacement.
        if not self.is_open and not peer.stage:
            self._record(Outcome(Kind.LOST, f"Node {self.nodes[launcher]} ({peer.host}) {how}. {CONTINUE}"))

    def _record(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if self.is_open:
            linger = LINGER_SECONDS if outcome.kind <= Kind.FAILED else 0
            self.deadline = min(self.deadline, self.clock.read() + linger)
        if not outcome.is_orderly and not self.aborted:
            self.aborted = True
            self._broadcast("abort")

    def _check_arrivals(self) -> None:
        waited = self.clock.read()
        if len(self.peers) == len(self.nodes):
            self.is_open = False
            if not self.aborted:
                hosts = {self.nodes[launcher]: peer.host for launcher, peer in self.peers.items()}
                self._broadcast("joined", hosts=[hosts[node] for node in sorted(hosts)], address=self._address())
        elif waited >= self.deadline:
            self.is_open = False
            if not self.aborted:
                where = f"{self.placement.master_addr}, port {self.listener.getsockname()[1]}"
                advice = f"Check that the command runs there and can reach {where}, or raise --join_timeout."
                self._record(
                    Outcome(
                        Kind.FAILED, f"Timed out after {self.deadline:g} s of waiting for {self._missing()}. {advice}"
                    )
                )
        elif waited >= self._next_notice and not self.aborted:
            self._next_notice = waited + 15
            self._broadcast("waiting", missing=self._missing())

    def _address(self) -> str:
        """This node's, as other nodes reach it."""
        used = (network.local_address(peer.channel.connection) for launcher, peer in self.peers.items() if launcher)
        return next((address for address in used if not network.is_loopback(address)), network.LOOPBACK)

    def _missing(self) -> str:
        absent = sorted({node for launcher, node in enumerate(self.nodes) if launcher not in self.peers})
        names = ", ".join(self.placement.hosts[node] for node in absent[:20])
        return f"{len(absent)} of {self.placement.nodes} nodes: {names}{', …' if len(absent) > 20 else ''}"

    def _compare(self) -> None:
        if any(peer.facts is None for peer in self.peers.values()) or len(self.peers) < len(self.nodes):
            return
        leader = self.peers[0]
        for peer in self.peers.values():
            ours, theirs = leader.facts or {}, peer.facts or {}
            if differences := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
                lines = [
                    f"  {name}: {ours.get(name)!r:.200} on node 0, but {theirs.get(name)!r:.200}"
                    for name in differences[:10]
                ]
                heading = f"{peer.host} does not have the same job as node 0 ({leader.host})."
                advice = "Give all nodes the same version, settings, model and photos."
                self._record(Outcome(Kind.BAD_INPUT, "\n".join((heading, *lines, advice))))
                return
        self._broadcast("agreed", note=leader.note)
        for peer in self.peers.values():
            peer.facts = None

    def _send_verdict(self) -> None:
        if self.is_open or not self.outcomes:
            return
        reached = min((peer.stage for peer in self.peers.values()), default=0)
        for peer in self.peers.values():
            if peer.answered < peer.stage <= reached:
                peer.answered = peer.stage
                peer.channel.send("verdict", outcome=cause_among(self.outcomes).dump())

    def _broadcast(self, kind: str, **fields: Any) -> None:
        for peer in self.peers.values():
            peer.channel.send(kind, **fields)


def _allow_connections(count: int) -> None:
    """The usual limit of 1,024 open files is less than a large job's launchers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 512:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
