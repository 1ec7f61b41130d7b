"""Runs the containers of JobSets as local processes. Like a cluster, it only restarts what has exited."""

import base64
import contextlib
import os
import re
import subprocess
import threading
from collections import defaultdict
from pathlib import Path

from support.command import DILOCO, TIMEOUT


def expanded(text, variables):
    """As the kubelet does it."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def container_of(jobset, secret, slice=0, host=0):
    """Its command and its environment."""
    (container,) = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]
    fields = {
        "spec.nodeName": "node",
        "metadata.annotations['jobset.sigs.k8s.io/job-index']": str(slice),
        "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(host),
    }
    variables = {}
    for entry in container["env"]:
        match entry:
            case {"value": value}:
                variables[entry["name"]] = expanded(value, variables)
            case {"valueFrom": {"fieldRef": {"fieldPath": field}}}:
                variables[entry["name"]] = fields[field]
            case {"valueFrom": {"secretKeyRef": source}} if source["key"] in secret["data"] or not source.get(
                "optional"
            ):
                assert source["name"] == secret["metadata"]["name"]
                variables[entry["name"]] = base64.b64decode(secret["data"][source["key"]]).decode()
    return [expanded(each, variables) for each in container["command"] + container.get("args", [])], variables


class Pods(contextlib.AbstractContextManager):
    def __init__(self, folder, jobsets, secrets):
        self.running, self.exit_codes, self._is_over = {}, defaultdict(list), False
        self._folder, self._threads = folder, []
        self._secrets = {secret["metadata"]["namespace"]: secret for secret in secrets}
        self.add(jobsets)

    def add(self, jobsets):
        for jobset in jobsets:
            secret = self._secrets[jobset["metadata"]["namespace"]]
            self._threads.append(threading.Thread(target=self._keep, args=(self._folder, jobset, secret)))
            self._threads[-1].start()

    def _keep(self, folder, jobset, secret):
        role, job = jobset["metadata"]["labels"]["app.kubernetes.io/component"], jobset["spec"]["replicatedJobs"][0]
        hosts = range(job["template"]["spec"]["parallelism"])
        containers = [container_of(jobset, secret, slice, host) for slice in range(job["replicas"]) for host in hosts]
        path = f"{Path(DILOCO).parent}{os.pathsep}{os.environ['PATH']}"
        while not self._is_over and len(self.exit_codes[role]) <= jobset["spec"]["failurePolicy"]["maxRestarts"]:
            with (folder / f"{role}.log").open("a") as log:
                self.running[role] = [
                    subprocess.Popen(
                        command,
                        env=os.environ | {"PATH": path} | own,
                        cwd=folder,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,  # or a frozen one is hung up on when the tests' shell exits
                    )
                    for command, own in containers
                ]
            self.exit_codes[role].append(max((process.wait() for process in self.running[role]), key=abs))
            if self.exit_codes[role][-1] == 0:
                return

    @property
    def are_running(self):
        return any(thread.is_alive() for thread in self._threads)

    def wait(self):
        for thread in self._threads:
            thread.join(TIMEOUT)

    def __exit__(self, *_):
        self._is_over = True
        while self.are_running:
            for processes in list(self.running.values()):
                for process in processes:
                    process.kill()
            self._threads[0].join(0.1)
