"""The leading launcher's view of all launchers: who has come, whether they agree, who is lost, and why the job ended.

Every launcher, the leader too, holds one connection to the hub:

    launcher -> hub                           hub -> launcher
                                              greeting   which job meets here
    hello   its seat and its idea of the job  waiting    who is missing; then `met`, or `refused`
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
from .channel import Channel, Message, Stopwatch
from .outcome import CONTINUE, Kind, Outcome, cause_among
from .placement import Placement

LINGER_SECONDS = 20
"""How long a job that has already failed waits for late nodes, only to tell them."""


@dataclass
class Seat:
    channel: Channel
    host: str
    facts: dict[str, Any] | None = None
    note: Any = None
    stage: int = 0
    """How many of the two rounds of `end` it has reached."""
    answered: int = 0


class Hub:
    def __init__(
        self, listener: socket.socket, placement: Placement, key: str, join_timeout: float, peer_timeout: float
    ) -> None:
        _allow_connections(len(placement.launcher_nodes))
        listener.listen(4096)
        listener.setblocking(False)
        self.listener, self.placement, self.key = listener, placement, key
        self.deadline, self.peer_timeout = join_timeout, peer_timeout
        self.nodes = placement.launcher_nodes
        self.clock = Stopwatch()
        self.strangers: list[Channel] = []
        self.seats: dict[int, Seat] = {}
        self.outcomes: list[Outcome] = []
        self.meeting = True
        self.aborted = self.stopping = False
        self._next_roll_call = 2.0

    def poll(self) -> None:
        self._admit()
        for launcher, seat in list(self.seats.items()):
            for message in seat.channel.poll():
                self._hear(seat, message)
            if seat.channel.closed or seat.channel.silence.read() > self.peer_timeout:
                self._lose(launcher, seat)
        if self.meeting:
            self._call_the_roll()
        elif not self.aborted:
            self._compare()
        self._pass_verdict()

    def close(self) -> None:
        self.listener.close()
        for channel in (*self.strangers, *(seat.channel for seat in self.seats.values())):
            channel.poll()  # closing with heartbeats unread would reset the connection, and could lose the verdict
            channel.close()

    def _admit(self) -> None:
        while True:
            try:
                channel = Channel(self.listener.accept()[0])
            except OSError:
                break
            channel.send("greeting", key=self.key, open=self.meeting)
            self.strangers.append(channel)
        for channel in list(self.strangers):
            messages = channel.poll()
            if messages or channel.closed or channel.silence.read() > self.peer_timeout:
                self.strangers.remove(channel)
                try:
                    seated = bool(messages) and self._seat(channel, *messages)
                except (KeyError, TypeError, ValueError):
                    seated = False
                if not seated:
                    channel.close()

    def _seat(self, channel: Channel, hello: Message, *more: Message) -> bool:
        launcher, host, shape = int(hello["launcher"]), str(hello["host"]), str(hello["shape"])
        taken = self.seats.get(launcher)
        if not self.meeting or (taken and taken.host == host and shape == self.placement.shape):
            return False  # a restarted node: it tries again, until its predecessor's seat or job is gone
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
        seat = self.seats[launcher] = Seat(channel, host)
        if self.aborted:
            channel.send("abort")
        for message in more:
            self._hear(seat, message)
        return True

    def _hear(self, seat: Seat, message: Message) -> None:
        if message["kind"] == "agree":
            seat.facts, seat.note = message["facts"], message["note"]
        elif message["kind"] == "stop" and not self.stopping:
            self.stopping = True
            self._broadcast("stop", reason=message["reason"])
        elif message["kind"] == "abort":
            self._record(Outcome(Kind.BYSTANDER))
        elif message["kind"] == "end":
            seat.stage = message["stage"]
            self._record(Outcome.load(message["outcome"]))

    def _lose(self, launcher: int, seat: Seat) -> None:
        how = "has gone" if seat.channel.closed else f"has been silent for {self.peer_timeout:g} s"
        seat.channel.close()
        del self.seats[launcher]
        # While the nodes are still meeting, the scheduler may yet send a replacement.
        if not self.meeting and not seat.stage:
            self._record(Outcome(Kind.LOST, f"Node {self.nodes[launcher]} ({seat.host}) {how}. {CONTINUE}"))

    def _record(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if self.meeting:
            linger = LINGER_SECONDS if outcome.kind <= Kind.FAILED else 0
            self.deadline = min(self.deadline, self.clock.read() + linger)
        if not outcome.is_orderly and not self.aborted:
            self.aborted = True
            self._broadcast("abort")

    def _call_the_roll(self) -> None:
        waited = self.clock.read()
        if len(self.seats) == len(self.nodes):
            self.meeting = False
            if not self.aborted:
                hosts = {self.nodes[launcher]: seat.host for launcher, seat in self.seats.items()}
                self._broadcast("met", hosts=[hosts[node] for node in sorted(hosts)], address=self._address())
        elif waited >= self.deadline:
            self.meeting = False
            if not self.aborted:
                where = f"{self.placement.master_addr}, port {self.listener.getsockname()[1]}"
                advice = f"Check that the command runs there and can reach {where}, or raise --join_timeout."
                self._record(
                    Outcome(Kind.FAILED, f"Waited {self.deadline:g} s in vain for {self._missing()}. {advice}")
                )
        elif waited >= self._next_roll_call and not self.aborted:
            self._next_roll_call = waited + 15
            self._broadcast("waiting", missing=self._missing())

    def _address(self) -> str:
        """This node's, as other nodes reach it."""
        used = (network.local_address(seat.channel.connection) for launcher, seat in self.seats.items() if launcher)
        return next((address for address in used if not network.is_loopback(address)), network.LOOPBACK)

    def _missing(self) -> str:
        absent = sorted({node for launcher, node in enumerate(self.nodes) if launcher not in self.seats})
        names = ", ".join(self.placement.hosts[node] for node in absent[:20])
        return f"{len(absent)} of {self.placement.nodes} nodes: {names}{', …' if len(absent) > 20 else ''}"

    def _compare(self) -> None:
        if any(seat.facts is None for seat in self.seats.values()) or len(self.seats) < len(self.nodes):
            return
        leader = self.seats[0]
        for seat in self.seats.values():
            ours, theirs = leader.facts or {}, seat.facts or {}
            if differences := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
                lines = [
                    f"  {name}: {ours.get(name)!r:.200} on node 0, but {theirs.get(name)!r:.200}"
                    for name in differences[:10]
                ]
                heading = f"{seat.host} does not have the same job as node 0 ({leader.host})."
                advice = "Give all nodes the same version, settings, model and photos."
                self._record(Outcome(Kind.BAD_INPUT, "\n".join((heading, *lines, advice))))
                return
        self._broadcast("agreed", note=leader.note)
        for seat in self.seats.values():
            seat.facts = None

    def _pass_verdict(self) -> None:
        if self.meeting or not self.outcomes:
            return
        reached = min((seat.stage for seat in self.seats.values()), default=0)
        for seat in self.seats.values():
            if seat.answered < seat.stage <= reached:
                seat.answered = seat.stage
                seat.channel.send("verdict", outcome=cause_among(self.outcomes).dump())

    def _broadcast(self, kind: str, **fields: Any) -> None:
        for seat in self.seats.values():
            seat.channel.send(kind, **fields)


def _allow_connections(count: int) -> None:
    """The usual limit of 1,024 open files is less than a large job's launchers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 512:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
