"""`platform=manual`: the user is the scheduler."""

import shlex
from collections.abc import Sequence

from diloco_cli.launch.cluster.scheduler import Role, Scheduler
from diloco_cli.store.buckets.location import Bucket
from diloco_cli.store.personal import trust
from diloco_cli.transport.addresses import advertised_host, with_port


class ManualScheduler(Scheduler):
    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        return {f"{role.name}.txt": "\n".join(_commands(role)) + "\n" for role in roles}

    def submit(self, roles: Sequence[Role]) -> None:
        print("Start each of these on its machine, and again whenever it exits with another code than 0:")
        print("\n".join(f"  {command}" for role in roles for command in _commands(role)))
        if isinstance(self._run.path, Bucket):
            print(f"On another machine, add --secrets=FOLDER with a copy of {self._run.secrets}.")
        alone = [role.name for role in roles if role.island and role.dials_syncer and len(_commands(role)) == 1]
        if alone:
            network = self._spec.network
            secrets = self._run.secrets
            address = with_port(advertised_host(network), network.port)
            files = "token and certificate.pem" if network.uses_tls else "token"
            print(f"A machine that cannot reach the run's directory needs a folder with the {files} from {secrets}:")
            flags = f"--name={alone[0]}", f"--syncer={address}", "--secrets=FOLDER"
            print("  diloco island", *flags, *trust.flags_for_workers(self._spec))


def _commands(role: Role) -> list[str]:
    hosts = role.island.shape.hosts if role.island else 1
    return [shlex.join(["diloco", *role.arguments, *[f"--host={host}"] * (hosts > 1)]) for host in range(hosts)]
