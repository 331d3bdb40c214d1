"""This launcher among the others. It never blocks, so that silence can only mean death: slow work goes to a thread."""

import hashlib
import logging
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .. import __version__
from ..base.threads import in_background
from ..config.groups.cluster import ClusterSettings
from . import network
from .channel import AwakeClock, Channel, Message
from .discovery import bind_first_free, find_server, rendezvous_ports
from .outcome import CONTINUE, Ended, Kind, Outcome, cause_among
from .placement import Placement
from .server import RendezvousServer
from .signals import StopFlag

log = logging.getLogger(__name__)

T = TypeVar("T")

TICK_SECONDS = 0.02
OWN_JOB_SECONDS = 10
"""How long to look for a server with this node's output before joining another, which then names the mistake."""
WORK_DONE, RELEASED = 1, 2


class Rendezvous:
    def __init__(self, placement: Placement, settings: ClusterSettings, stop: StopFlag, purpose: str) -> None:
        """Where the scheduler does not name the job, `purpose` tells it from others that meet on the same host."""
        self.placement, self.settings, self.stop = placement, settings, stop
        self.key = hashlib.sha256((placement.job_id or purpose).encode(errors="replace")).hexdigest()[:16]
        self.is_leader = placement.launcher == 0
        self.is_alone = len(placement.launcher_nodes) == 1
        self.aborted = False
        self.outcome = Outcome(Kind.FINISHED)
        """How this launcher's own part ended."""
        self.address = network.LOOPBACK
        """This node's, on the network that leads to the leader."""
        self._server: RendezvousServer | None = None
        self._channel: Channel | None = None
        self._replies: dict[str, Message] = {}
        self._disconnected: Outcome | None = None
        self._verdict = Outcome(Kind.FINISHED)
        self._stop_is_shared = False
        self._work: Future[Any] | None = None

    @property
    def has_abandoned_work(self) -> bool:
        return self._work is not None and not self._work.done()

    def connect(self) -> None:
        ports = rendezvous_ports(self.placement, self.settings)
        if self.is_leader:
            private = self._leader_address() == network.LOOPBACK
            listener = bind_first_free(range(1) if self.is_alone else ports, private=private)
            self._server = RendezvousServer(
                listener, self.placement, self.key, self.settings.join_timeout, self.settings.peer_timeout
            )
            ours, theirs = socket.socketpair()
            self._server.unregistered.append(Channel(theirs))
            self._channel = Channel(ours)
        else:
            self._channel = self._reach_leader(ports)
            self.address = network.local_address(self._channel.connection)
        self._channel.send(
            "hello", launcher=self.placement.launcher, host=socket.gethostname(), shape=self.placement.shape
        )

    def join(self) -> None:
        """Wait until all have come, and learn their names."""
        self.connect()
        joined = self._await("joined")
        # Workers get the address that has just worked, and not a name, whose failure torch would retry in silence.
        self.placement = replace(self.placement, master_addr=joined["address"])
        if network.is_loopback(self.address):
            self.address = joined["address"]
        if self.placement.hosts[1:2] == ("node-1",):
            self.placement = replace(self.placement, hosts=tuple(joined["hosts"]))
        self.agree({"dreamfleet": __version__})

    def agree(self, facts: dict[str, Any] | None = None, note: Any = None) -> Any:
        """Wait for all, end the job with bad input unless their `facts` are equal, and return the leader's `note`."""
        self._send("agree", facts=facts or {}, note=note)
        return self._await("agreed")["note"]

    def run_interruptibly(self, work: Callable[[], T]) -> T:
        """Do slow work that has nothing to save, and abandon it at a signal or when the job fails elsewhere."""
        future = self._work = in_background(work)
        while not future.done():
            self.poll()
            self._leave_if_over()
        return future.result()

    @contextmanager
    def holding(self, resource: AbstractContextManager[T]) -> Iterator[T]:
        """Hold `resource` until every node's workers have ended, and release it with the whole job's cause."""
        held = self.run_to_completion(resource.__enter__, stoppable=True)
        try:
            yield held
        except Exception as error:
            self.note(error)
        error_of_job = self.conclude(WORK_DONE).error()
        self.run_to_completion(
            lambda: resource.__exit__(type(error_of_job) if error_of_job else None, error_of_job, None)
        )
        if error_of_job:
            raise Ended(Outcome(Kind.BYSTANDER))

    def poll(self) -> None:
        """Listen, and be heard, for one tick."""
        time.sleep(TICK_SECONDS * (1 + self.placement.nodes // 100))
        if self.stop.is_set() and not self._stop_is_shared:
            self._stop_is_shared = True
            self._send("stop", reason=f"{self.stop.reason} on {socket.gethostname()}")
        if self._server:
            self._server.poll()
        if not self._channel or self._disconnected:
            return
        for message in self._channel.poll():
            self._handle(message)
        if self._channel.closed or self._channel.silence.read() > self.settings.peer_timeout:
            how = "has gone" if self._channel.closed else f"has been silent for {self.settings.peer_timeout:g} s"
            self._disconnect(Outcome(Kind.LOST, f"Node 0 ({self.placement.hosts[0]}) {how}. {CONTINUE}"))

    def abort(self) -> None:
        """Have all nodes end their workers. The reason follows with `conclude`, once it is known."""
        if not self.aborted:
            self.aborted = True
            self._send("abort")

    def note(self, error: Exception) -> None:
        outcome = error.outcome if isinstance(error, Ended) else Outcome.of(error)
        if outcome.kind is Kind.STOPPED and not isinstance(error, Ended):
            outcome = replace(outcome, kind=Kind.INTERRUPTED)  # only workers can agree to stop
        self.outcome = cause_among((self.outcome, outcome))

    def conclude(self, stage: int = RELEASED) -> Outcome:
        """Tell the others how this launcher ended, wait for theirs, and return the cause of the job's end."""
        origin = socket.gethostname() if self.placement.nodes > 1 and self.outcome.message else ""
        self._send("end", stage=stage, outcome=replace(self.outcome, origin=origin, details="").dump())
        while self._channel and not (self._disconnected or "verdict" in self._replies or self.stop.at_once):
            self.poll()
        if reply := self._replies.pop("verdict", None):
            self._verdict = Outcome.load(reply["outcome"])
            return self._verdict
        unconfirmed = Outcome(Kind.BYSTANDER, f"Quit without waiting for the other nodes. {CONTINUE}")
        return cause_among((self._verdict, self.outcome, self._disconnected or unconfirmed))

    def close(self) -> None:
        if self._server:
            self._server.close()
        if self._channel:
            self._channel.close()

    def _leader_address(self) -> str:
        return network.LOOPBACK if self.placement.nodes == 1 else self.placement.master_addr

    def _reach_leader(self, ports: range) -> Channel:
        address, clock, next_notice = self._leader_address(), AwakeClock(), 5.0
        while True:
            only_one = len(ports) == 1 or clock.read() > OWN_JOB_SECONDS
            any_job = only_one and not self.placement.job_id
            attempt = in_background(partial(find_server, address, ports, self.key, any_job=any_job))
            began = clock.read()
            while not attempt.done() or (isinstance(attempt.result(), str) and clock.read() < began + 0.25):
                self.poll()
                self._leave_if_over()
                clock.read()
            if isinstance(found := attempt.result(), Channel):
                return found
            if clock.read() >= self.settings.join_timeout:
                message = (
                    f"Timed out after {self.settings.join_timeout:g} s of waiting for node 0 at {address}, "
                    f"port {ports[0]}: {found}. Check that the command runs there, or raise --join_timeout."
                )
                raise Ended(Outcome(Kind.FAILED, message))
            if clock.read() >= next_notice:
                next_notice = clock.read() + 15
                log.warning("Waiting for node 0 at %s, port %d: %s", address, ports[0], found)

    def _handle(self, message: Message) -> None:
        match message["kind"]:
            case "waiting":
                log.info("Waiting for %s", message["missing"])
            case "stop":
                self._stop_is_shared = True
                self.stop.set(message["reason"])
            case "abort":
                self.aborted = True
            case "refused":
                self._disconnect(Outcome.load(message["outcome"]))
            case kind:
                self._replies[kind] = message

    def _disconnect(self, reason: Outcome) -> None:
        self.aborted = True
        self._disconnected = self._disconnected or reason

    def _send(self, kind: str, **fields: Any) -> None:
        if self._channel:
            self._channel.send(kind, **fields)

    def _await(self, kind: str) -> Message:
        while kind not in self._replies:
            self._leave_if_over()
            self.poll()
        return self._replies.pop(kind)

    def _leave_if_over(self) -> None:
        if self.aborted:
            raise Ended(Outcome(Kind.BYSTANDER))
        if self.stop.is_set():
            raise Ended(Outcome(Kind.INTERRUPTED, f"Stopped by {self.stop.reason} before training began. {CONTINUE}"))

    def run_to_completion(self, work: Callable[[], T], *, stoppable: bool = False) -> T:
        """Do slow work that must not be abandoned half done."""
        future = self._work = in_background(work)
        while not future.done():
            self.poll()
            if stoppable and self.aborted:
                self._stop_is_shared = True
                self.stop.set("a failure on another node")
            if self.stop.at_once:
                raise Ended(Outcome(Kind.INTERRUPTED, f"Quit at once. {CONTINUE}"))
        return future.result()
