"""Runs the containers of JobSets as local processes. It restarts what has exited by the JobSet's own rules, at once."""

import base64
import contextlib
import os
import re
import signal
import subprocess
import threading
from collections import defaultdict
from pathlib import Path

from support.command import DILOCO, TIMEOUT


def expanded(text, variables):
    """As the kubelet does it."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def container_of(jobset, secret, slice=0, host=0, restarts=0):
    """Its command and its environment."""
    (container,) = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]
    fields = {
        "spec.nodeName": "node",
        "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']": str(restarts),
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


def action_after(jobset, code):
    """Returns what JobSet does once a pod has exited with that code, by way of its Job's reason and message."""
    reason = "BackoffLimitExceeded"
    message = "Job has reached the specified backoff limit"
    job = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
    for index, rule in enumerate(job["podFailurePolicy"]["rules"]):
        if code in rule.get("onExitCodes", {}).get("values", ()):
            reason = "PodFailurePolicy"
            message = (
                f"Container diloco for pod a/b failed with exit code {code} matching FailJob rule at index {index}"
            )
            break
    for rule in jobset["spec"]["failurePolicy"].get("rules", ()):
        patterns = rule.get("onJobFailureMessagePatterns") or [""]
        if reason in rule["onJobFailureReasons"] and any(re.search(pattern, message) for pattern in patterns):
            return rule["action"]
    return "RestartJobSet"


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
        places = [(slice, host) for slice in range(job["replicas"]) for host in hosts]
        path = f"{Path(DILOCO).parent}{os.pathsep}{os.environ['PATH']}"
        counted_restarts = 0
        while not self._is_over and counted_restarts <= jobset["spec"]["failurePolicy"]["maxRestarts"]:
            containers = [container_of(jobset, secret, *place, len(self.exit_codes[role])) for place in places]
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
            code = self.exit_codes[role][-1]
            action = action_after(jobset, code)
            if code == 0 or action == "FailJobSet":
                return
            counted_restarts += action == "RestartJobSet"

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
                    with contextlib.suppress(ProcessLookupError):
                        if process.returncode is None:
                            os.killpg(process.pid, signal.SIGKILL)
            self._threads[0].join(0.1)
