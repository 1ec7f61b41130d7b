import socket
from types import SimpleNamespace

import psutil
import pytest

from diloco_cli.transport import addresses
from support.specs import make_spec

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5", "ib0": "10.9.0.5", "eth1": "10.1.0.5"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def describe(name_leads_to, interfaces=INTERFACES):
        def look_up(name):
            if name_leads_to is None:
                raise socket.gaierror
            return name, [], [name_leads_to]

        found = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in interfaces.items()}
        monkeypatch.setattr(socket, "gethostname", lambda: "node")
        monkeypatch.setattr(socket, "gethostbyname_ex", look_up)
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
        monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "eth1") for n in found})

    (tmp_path / "route").write_text("Iface\tDestination\tGateway\ndocker0\t000011AC\t0\neth0\t00000000\t0100000A\n")
    monkeypatch.setattr(addresses, "_ROUTES", tmp_path / "route")
    return describe


@pytest.mark.parametrize(
    ("name_leads_to", "address", "advertised"),
    [
        ("10.9.0.5", "10.9.0.5", "node"),
        ("127.0.1.1", "10.0.0.5", "10.0.0.5"),
        (None, "10.0.0.5", "10.0.0.5"),
        ("203.0.113.7", "10.0.0.5", "node"),  # behind NAT, where it could not be bound
        ("10.1.0.5", "10.0.0.5", "node"),  # of an interface that is down
    ],
)
def test_a_machine_gives_others_an_address_that_they_can_reach(name_leads_to, address, advertised, machine):
    network = make_spec("network.host=0.0.0.0").network
    machine(name_leads_to)
    assert (addresses.own_address(), addresses.advertised_host(network)) == (address, advertised)


def test_what_the_user_has_chosen_is_advertised(machine):
    network = make_spec("network.host=0.0.0.0").network
    machine("127.0.1.1")
    choices = {"advertise": "hub"}, {"host": "10.9.0.5"}, {"certificate": "node.pem"}
    assert [addresses.advertised_host(network.model_copy(update=each)) for each in choices] == [
        "hub",
        "10.9.0.5",
        "node",
    ]


def test_a_machine_without_a_network_uses_loopback(machine):
    machine("127.0.1.1", {"lo": "127.0.0.1", "usb0": "169.254.0.2"})
    assert addresses.own_address() == "127.0.0.1"
