"""`platform=manual`: the user is the scheduler."""

import shlex
from collections.abc import Sequence

from diloco_cli.launch.cluster.scheduler import Role, Scheduler
from diloco_cli.store.buckets.location import Bucket
from diloco_cli.store.personal import trust
from diloco_cli.transport.addresses import advertised_host, with_port


class ManualScheduler(Scheduler):
    """Starts nothing, and prints the commands for the user to run."""

    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        return {f"{role.name}.txt": "\n".join(_commands(role)) + "\n" for role in roles}

    def submit(self, roles: Sequence[Role]) -> None:
        print("Start each of these on its machine, and again whenever it exits with another code than 0:")
        print("\n".join(f"  {command}" for role in roles for command in _commands(role)))
        if isinstance(self._run.path, Bucket):
            print(f"On another machine, add --secrets=FOLDER with a copy of {self._run.secrets}.")

        # The hosts of a larger island need the run's directory to find each other.
        islands_of_one_host = [
            role for role in roles if role.island and role.dials_syncer and role.island.shape.hosts == 1
        ]
        if islands_of_one_host:
            self._explain_start_without_directory(islands_of_one_host[0].name)

    def _explain_start_without_directory(self, island: str) -> None:
        network = self._spec.network
        secrets = self._run.secrets
        address = with_port(advertised_host(network), network.port)
        files = "token and certificate.pem" if network.uses_tls else "token"
        print(f"A machine that cannot reach the run's directory needs a folder with the {files} from {secrets}:")
        flags = [f"--name={island}", f"--syncer={address}", "--secrets=FOLDER", *trust.flags_for_workers(self._spec)]
        print("  diloco island", " ".join(flags))


def _commands(role: Role) -> list[str]:
    """Returns the command line of each of the role's hosts."""
    command = ["diloco", *role.arguments]
    hosts = role.island.shape.hosts if role.island else 1
    if hosts == 1:
        return [shlex.join(command)]
    return [shlex.join([*command, f"--host={host}"]) for host in range(hosts)]
