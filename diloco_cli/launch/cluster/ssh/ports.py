"""The address at which a host reaches the syncer, and whether it does, found out with nothing installed."""

import contextlib
import functools
import secrets
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.ssh.machine import Machine, at_once
from diloco_cli.spec.platforms import Ssh
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.ssh import client
from diloco_cli.transport.addresses import with_port

_ADDRESS_VARIABLES = "RUNPOD_PUBLIC_IP", "PUBLIC_IPADDR"
_PORT_PREFIXES = "RUNPOD_TCP_PORT_", "VAST_TCP_PORT_"
_LAST_PORT = 65535  # a higher number asks the provider for any port that is the same inside and outside
_SSH_PORT = 22
_DIAL_SECONDS = 5
# A host may have no other Python than an old one of its system, so these two programs are plain.
_PYTHON = '"$(command -v python3 || uv python find --no-project)" -I -c'
_LISTENER = """
import socket, sys, threading
host, port, word = sys.argv[1:]
server = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
try:
    server.bind((host, int(port)))
except OSError as error:
    sys.exit(error.strerror)
server.listen(128)
def answer():
    while True:
        try:
            with server.accept()[0] as caller:
                caller.sendall(word.encode())
        except OSError:
            pass
threading.Thread(target=answer, daemon=True).start()
print(word, flush=True)
sys.stdin.read()
"""
_CALLER = """
import socket, sys
host, port, seconds = sys.argv[1:]
try:
    print(socket.create_connection((host, int(port)), float(seconds)).recv(64))
except OSError:
    pass
"""


class Routes:
    """Knows the way from each host to the syncer of one run."""

    def __init__(self, spec: RunSpec, machine: Callable[[str], Machine]) -> None:
        self._network = spec.network
        self._public_port = cast(Ssh, spec.platform).public_port
        self._syncer = machine(spec.syncer_host) if spec.syncer_host else None
        self._where = spec.syncer_host or "this machine"

    @property
    def listening(self) -> str:
        """The syncer's address on its own machine."""
        network = self._network
        return with_port("127.0.0.1" if network.listens_everywhere else network.host, network.port)

    def address_for(self, machine: Machine) -> str:
        """Returns the address at which a host is most likely to reach the syncer."""
        network = self._network
        if self._syncer and machine.name == self._syncer.name:
            return self.listening
        port = self._public_port or self._mapped_ports().get(network.port) or network.port
        if network.advertise:
            return with_port(network.advertise, port)
        if not network.listens_everywhere:
            return with_port(network.host, port)
        if not self._syncer:
            return with_port(machine.facts.client, port)
        # The host's name in the SSH config may stand for a provider's proxy, which passes on nothing but SSH.
        public_addresses = (self._variables.get(name) for name in _ADDRESS_VARIABLES)
        return with_port(next(filter(None, public_addresses), self._syncer.address), port)

    def way_to_open(self) -> str:
        """Returns the sentence that tells the user how to let hosts reach the syncer directly."""
        port = self._network.port
        where = self._where
        mapped = self._mapped_ports()
        if not mapped or port in mapped:
            return f"Open TCP port {port} of {where}. If it is mapped to another, name that in platform.public_port."
        others = [str(inner) for inner in sorted(mapped) if inner != _SSH_PORT]
        alternative = f", or set network.port to a mapped one that is free: {', '.join(others)}" if others else ""
        return f"Add {port} to the TCP ports that the provider exposes for {where}{alternative}."

    def closed_ports(self, machines: Sequence[Machine]) -> dict[str, str]:
        """Listens in the syncer's place, and returns a flag for each host that does not get through, by its name.

        It raises if nothing can listen there.
        """
        word = secrets.token_hex(16)

        def flag_of(machine: Machine) -> str:
            address = self.address_for(machine)
            host, _, port = address.rpartition(":")
            try:
                heard = machine.run(f"{_PYTHON} {shlex.join([_CALLER, host.strip('[]'), port, str(_DIAL_SECONDS)])}")
            except DilocoError as error:
                return f"The way from {machine.name} to the syncer cannot be tested. {error}"
            if word in heard:
                return ""
            return (
                f"{machine.name} cannot reach the syncer's port at {address}, and would use a tunnel through this "
                f"machine. {self.way_to_open()}"
            )

        with self._listener(word):
            flags = at_once(flag_of, machines)
        return {machine.name: flag for machine, flag in zip(machines, flags, strict=True) if flag}

    @contextlib.contextmanager
    def _listener(self, word: str) -> Iterator[None]:
        """Answers each connection to the syncer's port with `word`, for as long as the block lasts."""
        arguments = [_LISTENER, self._network.host, str(self._network.port), word]
        pipe = subprocess.PIPE
        if self._syncer:
            # The listener ends with the connection's input, which a script does not otherwise get.
            process = client.connect(self._syncer.name, "sh -s")
            script = self._syncer.script(f"exec {_PYTHON} {shlex.join(arguments)} <&3")
            assert process.stdin
            process.stdin.write(f"exec 3<&0\n{script}".encode(errors="surrogateescape"))
            process.stdin.flush()
        else:
            process = subprocess.Popen([sys.executable, "-I", "-c", *arguments], stdin=pipe, stdout=pipe, stderr=pipe)

        with process:
            assert process.stdout
            if not any(word.encode() in line for line in process.stdout):
                said = client.last_line(client.last_errors(process))
                raise DilocoError(
                    f"Nothing can listen on port {self._network.port} of {self._where} ({said}). If another run has "
                    "it, choose another network.port."
                )
            yield

    @functools.cached_property
    def _variables(self) -> dict[str, str]:
        """What its provider says about the syncer's container. Whoever adds an island may have no login there."""
        with contextlib.suppress(client.Unreachable):
            return self._syncer.facts.variables if self._syncer else {}
        return {}

    def _mapped_ports(self) -> dict[int, int]:
        """Returns the outer port for each port of the syncer's container that its provider says it has mapped."""
        mapped = {}
        for name, outer in self._variables.items():
            if name.startswith(_PORT_PREFIXES) and outer.isdecimal():
                requested = int(name.rpartition("_")[2])
                mapped[requested if requested <= _LAST_PORT else int(outer)] = int(outer)
        return mapped
