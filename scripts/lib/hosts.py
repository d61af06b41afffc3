"""Makes hosts from network namespaces on one bridge. A user namespace holds them, so no root is needed.

No traffic leaves that namespace.
"""

import os
import subprocess
import sys
from pathlib import Path

MARK = "TROUPE_IN_NAMESPACES"
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
# UCX finds its devices in /sys, which shows the network of whoever mounted it.
PREPARE = "mount -t sysfs sysfs /sys && ip link set lo up"


def shell(line: str) -> None:
    subprocess.run(line, shell=True, check=True)


def enter_namespaces() -> bool:
    """Runs this program again inside the namespaces. Returns False if this system does not allow that."""
    if MARK in os.environ:
        # UCX passes over bridges, so this host has a cable too.
        shell(f"{PREPARE} && ip link add switch up type bridge")
        shell("ip link add cable1 up master switch type veth peer name eth0")
        shell("ip address add 192.0.2.1/24 dev eth0 && ip link set eth0 up")
        return True
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    trial = f"{PREPARE} && ip link add type bridge && ip link add type veth && nsenter --version"
    if subprocess.run(["env", *UNSHARE, "sh", "-c", trial], capture_output=True).returncode != 0:
        return False
    os.execvpe("unshare", [*UNSHARE, sys.executable, *sys.argv], os.environ | {MARK: "1"})


class Host:
    """A host lives until this process ends, which closes its stdin."""

    def __init__(self, number: int) -> None:
        self.address, self.cable = f"192.0.2.{number}", f"cable{number}"
        command = ["unshare", "--net", "--mount", "sh", "-ec", f"{PREPARE}; echo; cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout is not None
        self.holder.stdout.readline()
        self.enter = f"nsenter --target {self.holder.pid} --net --mount"
        shell(f"ip link add {self.cable} type veth peer name eth0 netns {self.holder.pid}")
        shell(f"{self.enter} sh -ec 'ip address add {self.address}/24 dev eth0; ip link set eth0 up'")
        self.connect()

    def connect(self) -> None:
        shell(f"ip link set {self.cable} master switch up")

    def cut_off(self) -> None:
        """Its packets vanish, and nobody is told."""
        shell(f"ip link set {self.cable} nomaster")


def write_ssh(path: Path, hosts: list[Host]) -> Path:
    """Writes a cluster.ssh that leads to these hosts."""
    cases = "".join(f'  {host.address}) exec {host.enter} sh -c "$2" ;;\n' for host in hosts)
    path.write_text(f'#!/bin/sh\ncase "$1" in\n{cases}esac\n')
    path.chmod(0o755)
    return path
