"""Two hosts on one machine, each with its own network, name and disk, and a head node that bridges them.

All of it lives in one process namespace whose first process reads a pipe from the tests. However the tests end, every
daemon ends with them, and no packet can leave.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
from itertools import count
from pathlib import Path

import psutil

from tests.launcher.stage import DEADLINE, Process

HEAD_ADDRESS = "10.77.0.1"
NODES = ("n1", "n2")

SET_UP = r"""
set -eu
mount -t tmpfs tmpfs /run
mount -t sysfs sysfs /sys
hostname head
printf '127.0.0.1 localhost\n10.77.0.1 head\n10.77.0.11 n1\n10.77.0.12 n2\n' >/run/hosts
echo 'nameserver 127.0.0.1' >/run/resolv.conf
mount --bind /run/hosts /etc/hosts
mount --bind /run/resolv.conf /etc/resolv.conf
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.1/24 dev switch
ip link set switch up
mkdir scratch
for number in 1 2; do
    node=n$number
    mkdir -p disks/$node
    unshare --net --uts --mount sh -ec "hostname $node; mount -t sysfs sysfs /sys; mount --bind disks/$node scratch
        mount -t tmpfs tmpfs /dev/shm; echo \$\$ >/run/$node.pid; exec sleep infinity" &
    until [ -s /run/$node.pid ]; do kill -0 $!; sleep 0.05; done
    ip link add to-$node type veth peer name eth0 netns "$(cat /run/$node.pid)"
    ip link set to-$node master switch up
    ./on $node sh -ec "ip address add 10.77.0.1$number/24 dev eth0; ip link set eth0 up; ip link set lo up"
done
echo ready
exec cat
"""
ON = """#!/bin/sh
node=$1; shift
exec nsenter --target "$(cat "/run/$node.pid")" --net --uts --mount --wd env TMPDIR={scratch} "$@"
"""
SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
node=$1; shift
exec {folder}/on "$node" sh -c "$*"
"""


class Hosts:
    def __init__(self, folder):
        assert os.geteuid() == 0, "namespaces need root"
        self.folder, self.scratch, self.ssh = folder, folder / "scratch", folder / "remote-shell"
        proxied = ("http_proxy", "https_proxy", "all_proxy")
        self.environ = {name: value for name, value in os.environ.items() if name.lower() not in proxied}
        self._numbers = count()
        write_program(folder / "on", ON.format(scratch=shlex.quote(str(self.scratch))))
        write_program(self.ssh, SSH.format(folder=shlex.quote(str(folder))))
        namespaces = ["--net", "--uts", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = ["unshare", *namespaces, "tini", "--", "sh", "-c", SET_UP]
        self._owner = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._owner.stdout.readline() == "ready\n"
        (self._init,) = psutil.Process(self._owner.pid).children()

    def prefix(self, node="head"):
        enter = ["nsenter", "--target", str(self._init.pid), "--net", "--uts", "--mount", "--ipc", "--pid", "--wd"]
        return enter if node == "head" else [*enter, str(self.folder / "on"), node]

    def run(self, *command, node="head", check=True, **variables):
        line = [*self.prefix(node), *map(str, command)]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": DEADLINE}
        done = subprocess.run(line, env=self.environ | variables, check=False, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def start(self, *command, node="head", **variables):
        log = self.folder / f"{node}-{next(self._numbers)}.log"
        return Process([*self.prefix(node), *map(str, command)], log, env=self.environ | variables)

    def wipe_disks(self):
        for folder in self.folder.glob("disks/*/work"):
            shutil.rmtree(folder)

    def processes(self):
        """All that run on any of the hosts."""
        ours, inside = Path(f"/proc/{self._init.pid}/ns/pid").readlink(), set()
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if Path(f"/proc/{pid}/ns/pid").readlink() == ours:
                    inside.add(psutil.Process(pid))
        return inside

    def close(self):
        self._owner.communicate(timeout=DEADLINE)


def write_program(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)
