"""Machines with a real sshd, each with its own network, processes, name and home folder, and a delay between them.

They see neither this checkout nor the launcher's files. Packages come from the wheels of `just _wheels`.
"""

import contextlib
import fcntl
import os
import select
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import zipfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

import psutil

from support.command import eventually

CHECKOUT = Path(__file__).parents[2]
LAUNCHER = "10.8.0.1"
WITHOUT_UV = f"{sys.base_prefix}/bin:/usr/bin:/bin"  # a PATH for a host
_QUICK_EXCHANGE = "KexAlgorithms curve25519-sha256"  # the usual one takes most of a login's CPU time
_TUNSETIFF, _TUN_WITHOUT_PACKET_INFO = 0x400454CA, 0x1001


def _key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class Switch(contextlib.AbstractContextManager):
    """Holds each packet for half the round trip. `is_blocked(source, destination, port)` judges new connections."""

    def __init__(self, rtt_ms):
        self.unplugged, self.is_blocked = set(), lambda *_: False
        self.mapped_ports = {}  # by the address of a container, whose other ports are closed: {outer: inner}
        self._delay, self._devices, self._has_ended = rtt_ms / 2e3, {}, False
        self._thread = threading.Thread(target=self._relay)
        self._thread.start()

    def plug(self, address, pid):
        name, device = f"site{address.rpartition('.')[2]}", os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_PACKET_INFO))
        subprocess.run(["ip", "link", "set", name, "netns", str(pid)], check=True)
        setup = f"link set lo up\naddr add {address}/24 dev {name}\nlink set {name} up mtu 9000"
        subprocess.run(["nsenter", f"--target={pid}", "--net", "ip", "-batch", "-"], input=setup.encode(), check=True)
        self._devices = self._devices | {address: device}

    def __exit__(self, *_):
        self._has_ended = True
        self._thread.join()
        for device in self._devices.values():
            os.close(device)

    def _relay(self):
        line = deque()
        while not self._has_ended:
            pause = line[0][0] - time.monotonic() if line else 0.1
            for device in select.select(self._devices.values(), [], [], max(0, pause))[0]:
                with contextlib.suppress(OSError):  # its namespace has ended
                    if (packet := os.read(device, 2**16))[0] >> 4 == 4 and self._passes(packet):
                        line.append((time.monotonic() + self._delay, socket.inet_ntoa(packet[16:20]), packet))
            while line and line[0][0] <= time.monotonic():
                _, destination, packet = line.popleft()
                with contextlib.suppress(OSError):
                    os.write(self._devices[destination], self._translated(packet))

    def _passes(self, packet):
        ends = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
        opens = packet[9] == socket.IPPROTO_TCP and packet[33] & 0x12 == 0x02
        port = int.from_bytes(packet[22:24])
        is_refused = opens and (self.is_blocked(*ends, port) or port not in self.mapped_ports.get(ends[1], [port]))
        return ends[1] in self._devices and not self.unplugged & {*ends} and not is_refused

    def _translated(self, packet):
        """With the outer port of a container that sends it, and the inner port of one that gets it."""
        if packet[9] != socket.IPPROTO_TCP:
            return packet
        inward = self.mapped_ports.get(socket.inet_ntoa(packet[16:20]), {})
        outward = {inner: outer for outer, inner in self.mapped_ports.get(socket.inet_ntoa(packet[12:16]), {}).items()}
        ports = struct.unpack_from("!HH", packet, 20)
        new_ports = outward.get(ports[0], ports[0]), inward.get(ports[1], ports[1])
        if new_ports == ports:
            return packet
        checksum = (int.from_bytes(packet[36:38]) + sum(ports) - sum(new_ports)) % 0xFFFF
        return packet[:20] + struct.pack("!HH", *new_ports) + packet[24:36] + checksum.to_bytes(2) + packet[38:]


class Container(NamedTuple):
    """Makes a host a rented container. Each boot gives it a new disk, and only /workspace outlasts that."""

    disk_size: str
    ports: dict[int, int]  # {outer: inner}
    variables: dict[str, str]  # of its first process alone
    has_volume: bool = True


class SshHost(contextlib.AbstractContextManager):
    def __init__(self, site, name, address, path, container, sshd_settings):
        self.name, self.address, self._site, self._container = name, address, site, container
        self.home, self._own = site.folder / f"home of {name}", site.folder / f"sshd-{name}"
        self.home.mkdir()
        self._own.mkdir()
        self.log = self._own / "log"
        self.volume = self._own / "volume"
        if container:
            site.switch.mapped_ports[address] = container.ports
        # As on some rented machines, the login script talks and moves elsewhere.
        (self.home / ".bashrc").write_text("echo Welcome; cd /\n")
        self.public_key = _key(self._own / "key")
        variables = {"HOME": site.home, "PATH": path, "AWS_EC2_METADATA_DISABLED": "true", "PIP_NO_INDEX": 1}
        variables |= {"PIP_FIND_LINKS": site.wheels, "UV_FIND_LINKS": site.wheels, "UV_OFFLINE": 1}
        variables["UV_CACHE_DIR"] = site.folder / "uv"  # so that each wheel is unpacked once
        variables["UV_LINK_MODE"] = "symlink"  # since each home folder is a mount of its own
        variables["PYTHONPYCACHEPREFIX"] = site.folder / "bytecode"  # so that each module is compiled once
        variables["JAX_DISABLE_MOST_OPTIMIZATIONS"] = os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"]
        settings = {"HostKey": self._own / "key", "AuthorizedKeysFile": site.folder / "id.pub", "StrictModes": "no"}
        settings |= {"PidFile": "none", "SetEnv": " ".join(f'"{key}={value}"' for key, value in variables.items())}
        settings |= sshd_settings
        (self._own / "config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        holding = ["unshare", "--net", "sh", "-c", "echo; cat"]
        self._network = subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._network.stdout.readline()
        site.switch.plug(address, self._network.pid)
        self.boot()

    def boot(self):
        hidden = (CHECKOUT, self._site.private, "/run")
        root = self._own / "disk/root" if self._container else "/"
        steps = self._making_container(root) if self._container else [["mount", "--bind", self.home, self._site.home]]
        steps += [["mount", "-t", "tmpfs", "none", f"{root}/{folder}"] for folder in hidden]
        steps += [["mkdir", f"{root}/run/sshd"], ["hostname", self.name]]
        steps += [["chroot", root, shutil.which("sshd"), "-D", "-e", "-f", self._own / "config"], ["exit"]]
        inside = "\n".join(shlex.join(map(str, step)) for step in steps)
        apart = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts"
        environment = os.environ | (self._container.variables if self._container else {})
        with self.log.open("w") as output:
            command = ["nsenter", f"--target={self._network.pid}", "--net", *apart, "sh", "-ec", inside]
            self._system = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd="/")
        eventually(lambda: "Server listening" in self.log.read_text() or self._system.poll(), f"{self.name} to boot")
        assert self._system.poll() is None, self.log.read_text()
        self._site.switch.unplugged.discard(self.address)

    def _making_container(self, root):
        """The commands that lay an empty disk over this machine's files, as a container's is laid over its image."""
        disk = root.parent
        steps = [
            ["mkdir", "-p", disk, self.volume],
            ["mount", "-t", "tmpfs", "-o", f"size={self._container.disk_size}", "none", disk],
            ["mkdir", root, disk / "changes", disk / "work"],
            ["mount", "-t", "overlay", "-o", f"lowerdir=/,upperdir={disk}/changes,workdir={disk}/work", "none", root],
            ["mkdir", "-p", f"{root}/{self._site.home}", root / "workspace"],
        ]
        for shared in "/dev", "/proc", self._site.folder / "uv", self._site.folder / "bytecode", self._own:
            steps += [["mkdir", "-p", f"{root}/{shared}"], ["mount", "--bind", shared, f"{root}/{shared}"]]
        if self._container.has_volume:
            steps.append(["mount", "--bind", self.volume, root / "workspace"])
        return steps

    def seen(self, path):
        """Where this process finds a path of the host's, while that is up."""
        (first,) = psutil.Process(self._system.pid).children()
        sshd = next(process for process in first.children() if process.name() == "sshd")
        return Path(f"/proc/{sshd.pid}/root/{path}")

    def power_off(self):
        """No connection is closed, as far as anyone else can tell."""
        self._site.switch.unplugged.add(self.address)
        processes = self.processes()
        self._system.kill()
        self._system.wait()
        eventually(lambda: not any(map(_is_running, processes)), f"{self.name} to go down")

    def processes(self, *words):
        """With all these words on their command line. Its first process and its sshd are not among them."""
        found = []
        if self._system.poll() is not None:
            return found
        for process in psutil.Process(self._system.pid).children(recursive=True)[1:]:
            with contextlib.suppress(psutil.Error):
                if process.name() != "sshd" and _is_running(process) and set(words) <= set(process.cmdline()):
                    found.append(process)
        return found

    def __exit__(self, *_):
        self._system.kill()
        self._system.wait()
        self._network.communicate()


def _is_running(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Site(contextlib.ExitStack):
    """Commands on this machine reach its hosts with `environment`. They keep their files in `private`."""

    def __init__(self, folder, rtt_ms=50):
        super().__init__()
        self.folder, self.private, self.hosts = folder, folder / "launcher", {}
        (self.private / "bin").mkdir(parents=True)
        self.home = folder / "home of root"  # the path at which each host has its own
        for name in self.home.name, "uv", "bytecode":
            (folder / name).mkdir()
        self.wheels = shutil.copytree(CHECKOUT / ".wheels", folder / "wheels")
        with zipfile.ZipFile(max(self.wheels.glob("uv-*.whl"))) as wheel:
            program = next(name for name in wheel.namelist() if name.endswith("/scripts/uv"))
            self._uv = Path(wheel.extract(program, folder))
        self._uv.chmod(0o755)
        self.switch = self.enter_context(Switch(rtt_ms))
        self.switch.plug(LAUNCHER, os.getpid())
        self.config, self.known_hosts = self.private / "config", self.private / "known_hosts"
        _key(folder / "id")
        _key(folder / "other-id")
        self.config.write_text(f"IdentitiesOnly yes\nUserKnownHostsFile {self.known_hosts}\n{_QUICK_EXCHANGE}\n")
        # ssh finds ~/.ssh/config by the user's entry in /etc/passwd, and not by $HOME.
        (ssh := self.private / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.config} "$@"\n')
        ssh.chmod(0o755)
        self.environment = {"PATH": f"{ssh.parent}:{os.environ['PATH']}", "XDG_STATE_HOME": str(self.private / "state")}

    @property
    def next_address(self):
        return f"10.8.0.{len(self.hosts) + 2}"

    def add(self, name, *settings, path=None, container=None, sshd=None):
        path = path or f"{self._uv.parent}:{WITHOUT_UV}"
        host = self.enter_context(SshHost(self, name, self.next_address, path, container, sshd or {}))
        self.hosts[name] = host
        port = next(outer for outer, inner in container.ports.items() if inner == 22) if container else 22
        self.alias(name, host.address, f"Port {port}", *settings)
        with self.known_hosts.open("a") as file:
            file.write(f"{host.address if port == 22 else f'[{host.address}]:{port}'} {host.public_key}")
        return host

    def alias(self, name, address, *settings, key="id"):
        with self.config.open("a") as file:
            print(
                f"Host {name}",
                f"HostName {address}",
                f"IdentityFile {self.folder / key}",
                *settings,
                sep="\n",
                file=file,
            )
