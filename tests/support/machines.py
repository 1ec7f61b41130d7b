"""Machines that have a network of their own, and may be kept from seeing a folder."""

import contextlib
import shlex
import subprocess


class Machine(contextlib.AbstractContextManager):
    """Network and mount namespaces, which last until this is left."""

    def __init__(self, hidden=None):
        hide = f"mount -t tmpfs none {shlex.quote(str(hidden))}" if hidden else ":"
        command = ["unshare", "--net", "--mount", "sh", "-c", f"{hide} && ip link set lo up && echo && cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline()
        self.prefix = "nsenter", f"--target={self.holder.pid}", "--net", "--mount"

    def ip(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def __exit__(self, *_):
        self.holder.communicate()
