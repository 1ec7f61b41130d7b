"""A network namespace whose loopback packets pass through a TUN device, where this process holds them for a while.

Both ends use the kernel's own TCP, with its windows and default buffers. Traffic with 127.0.0.N takes link N.
"""

import contextlib
import fcntl
import json
import math
import os
import random
import select
import struct
import subprocess
import sys
import time
from collections import defaultdict, deque

_TUNSETIFF, _TUN_WITHOUT_PACKET_INFO = 0x400454CA, 0x1001
_SETUP = """
    PATH=$PATH:/usr/sbin
    ip link set lo up
    ip link set line0 up mtu {mtu} txqueuelen 20000
    for key in route_localnet accept_local; do echo 1 > /proc/sys/net/ipv4/conf/line0/$key; done
    for device in all line0; do echo 0 > /proc/sys/net/ipv4/conf/$device/rp_filter; done
    ip route add 127.0.0.0/8 dev line0 src 127.0.0.1 table 5
    ip rule add pref 10 iif lo to 127.0.0.0/8 lookup 5
    ip rule add pref 20 lookup local
    ip rule del pref 0
"""
_QUEUE_SECONDS = 0.2  # that a link with a limited rate holds before it drops packets
JUMBO = 8896  # the largest packets between Google Cloud's regions


class DelayLine(contextlib.AbstractContextManager):
    """Start commands with `prefix` to put them in the namespace."""

    def __init__(self, mtu=1500):
        command = "unshare", "--net", "--map-root-user", sys.executable, __file__, str(mtu)
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout.readline(), "the delay line needs network namespaces, /dev/net/tun and iproute2"
        self.prefix = "nsenter", f"--target={self._process.pid}", "--user", "--net", "--preserve-credentials"

    def shape(self, link=1, rtt_ms=0, mbps=None, loss=0):
        """Link 1 has the same address at both ends, so its two directions share `mbps`."""
        print(
            json.dumps([link, rtt_ms / 2e3, mbps * 1e6 / 8 if mbps else math.inf, loss]),
            file=self._process.stdin,
            flush=True,
        )
        self._process.stdout.readline()
        return self

    def __exit__(self, *_):
        self._process.communicate()


def relay(device):
    shapes, chance = defaultdict(lambda: (0, math.inf, 0)), random.Random(0).random
    lines, busy_until = defaultdict(deque), defaultdict(float)
    while True:
        wake = min((line[0][0] for line in lines.values() if line), default=time.monotonic() + 1)
        if sys.stdin in select.select([device, sys.stdin], [], [], max(0, wake - time.monotonic()))[0]:
            if not (order := sys.stdin.readline()):
                return
            link, *shapes[link] = json.loads(order)
            print(flush=True)
        now = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            for _ in range(256):
                packet = os.read(device, 2**16)
                ends = packet[15], packet[19]
                delay, rate, loss = shapes[max(ends)]
                if busy_until[ends] - now < _QUEUE_SECONDS and not (loss and chance() < loss):
                    busy_until[ends] = max(now, busy_until[ends]) + len(packet) / rate
                    lines[ends].append((busy_until[ends] + delay, packet))
        for line in lines.values():
            while line and line[0][0] <= now:
                os.write(device, line.popleft()[1])


if __name__ == "__main__":
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH", b"line0", _TUN_WITHOUT_PACKET_INFO))
    subprocess.run(["sh", "-ec", _SETUP.format(mtu=sys.argv[1])], check=True)
    print(flush=True)
    relay(tun)
