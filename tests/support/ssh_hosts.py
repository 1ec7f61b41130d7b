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
from collections import deque
from pathlib import Path

import psutil

from support.command import eventually

CHECKOUT = Path(__file__).parents[2]
LAUNCHER = "10.8.0.1"
_TUNSETIFF, _TUN_WITHOUT_PACKET_INFO = 0x400454CA, 0x1001


def _key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class Switch(contextlib.AbstractContextManager):
    """Holds each packet for half the round trip. `is_blocked(source, destination, port)` judges new connections."""

    def __init__(self, rtt_ms):
        self.unplugged, self.is_blocked = set(), lambda *_: False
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
                    os.write(self._devices[destination], packet)

    def _passes(self, packet):
        ends = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
        opens = packet[9] == socket.IPPROTO_TCP and packet[33] & 0x12 == 0x02
        is_refused = opens and self.is_blocked(*ends, int.from_bytes(packet[22:24]))
        return ends[1] in self._devices and not self.unplugged & {*ends} and not is_refused


class SshHost(contextlib.AbstractContextManager):
    def __init__(self, site, name, address, path):
        self.name, self.address, self._site = name, address, site
        self.home, self._own = site.folder / f"home of {name}", site.folder / f"sshd-{name}"
        self.home.mkdir()
        self._own.mkdir()
        # As on some rented machines, the login script talks and moves elsewhere.
        (self.home / ".bashrc").write_text("echo Welcome; cd /\n")
        self.public_key = _key(self._own / "key")
        variables = {"HOME": self.home, "PATH": path, "AWS_EC2_METADATA_DISABLED": "true", "PIP_NO_INDEX": 1}
        variables |= {"PIP_FIND_LINKS": site.wheels, "UV_FIND_LINKS": site.wheels, "UV_OFFLINE": 1}
        variables["UV_CACHE_DIR"] = site.folder / "uv"  # so that each wheel is unpacked once
        variables["JAX_DISABLE_MOST_OPTIMIZATIONS"] = os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"]
        settings = {"HostKey": self._own / "key", "AuthorizedKeysFile": site.folder / "id.pub", "StrictModes": "no"}
        settings |= {"PidFile": "none", "SetEnv": " ".join(f'"{key}={value}"' for key, value in variables.items())}
        (self._own / "config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        holding = ["unshare", "--net", "sh", "-c", "echo; cat"]
        self._network = subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._network.stdout.readline()
        site.switch.plug(address, self._network.pid)
        self.boot()

    def boot(self):
        hidden = (CHECKOUT, self._site.private, "/run")
        mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(folder))}; " for folder in hidden)
        sshd = shlex.join([shutil.which("sshd"), "-D", "-e", "-f", str(self._own / "config")])
        inside = f"cd /; {mounts}mkdir /run/sshd; hostname {self.name}; exec {sshd}"
        apart = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts"
        with (log := self._own / "log").open("w") as output:
            command = ["nsenter", f"--target={self._network.pid}", "--net", *apart, "sh", "-ec", inside]
            self._system = subprocess.Popen(command, stdout=output, stderr=output)
        eventually(lambda: "Server listening" in log.read_text(), f"the sshd of {self.name}")
        self._site.switch.unplugged.discard(self.address)

    def power_off(self):
        """No connection is closed, as far as anyone else can tell."""
        self._site.switch.unplugged.add(self.address)
        processes = self.processes()
        self._system.kill()
        self._system.wait()
        eventually(lambda: not any(map(_is_running, processes)), f"{self.name} to go down")

    def processes(self, *words):
        """With all these words on their command line. Its sshd is not among them."""
        found = []
        for process in psutil.Process(self._system.pid).children(recursive=True):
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
        self.wheels = shutil.copytree(CHECKOUT / ".wheels", folder / "wheels")
        self.switch = self.enter_context(Switch(rtt_ms))
        self.switch.plug(LAUNCHER, os.getpid())
        self.config, self.known_hosts = self.private / "config", self.private / "known_hosts"
        _key(folder / "id")
        _key(folder / "other-id")
        self.config.write_text(f"IdentitiesOnly yes\nUserKnownHostsFile {self.known_hosts}\n")
        # ssh finds ~/.ssh/config by the user's entry in /etc/passwd, and not by $HOME.
        (ssh := self.private / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.config} "$@"\n')
        ssh.chmod(0o755)
        self.environment = {"PATH": f"{ssh.parent}:{os.environ['PATH']}", "XDG_STATE_HOME": str(self.private / "state")}

    def add(self, name, *settings, path=f"{sys.base_prefix}/bin:/usr/bin:/bin"):
        host = self.enter_context(SshHost(self, name, f"10.8.0.{len(self.hosts) + 2}", path))
        self.hosts[name] = host
        self.alias(name, host.address, *settings)
        with self.known_hosts.open("a") as file:
            file.write(f"{host.address} {host.public_key}")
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
