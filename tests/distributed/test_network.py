"""Two nodes in network namespaces of their own, whose host names resolve to loopback."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import uuid

import pytest
import torch

from jobs import Job
from lightning_pp.distributed.network import allowed_by
from training import Stack, labelled, loader, make_trainer, one_process, seeded

NEW_MOUNTS, NEW_HOST_NAME, NEW_NETWORK = 0x20000, 0x4000000, 0x40000000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=20)


@pytest.fixture(scope="module")
def nodes():
    """Two namespaces, joined by `wire` as 10.77.0.1 and 10.77.0.2. Each also has `stub`, which leads nowhere."""
    names = [f"lightning-pp-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "add", "stub", "type", "veth", "peer", "name", "end")
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{node + 1}/24", "dev", "wire")
            ip("-n", name, "address", "add", f"10.{88 + node}.0.1/24", "dev", "stub")
            for link in ("lo", "wire", "stub", "end"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def enter(namespace, node, folder):
    """Move this process to a node. As on Debian, a node's own name resolves to 127.0.1.1."""
    libc, hosts = ctypes.CDLL(None), folder / f"hosts-{node}"
    with open(f"/run/netns/{namespace}") as handle:
        assert libc.setns(handle.fileno(), NEW_NETWORK) == libc.unshare(NEW_MOUNTS | NEW_HOST_NAME) == 0
    socket.sethostname(f"node{node}")
    hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{node}\n10.77.0.{2 - node} node{1 - node}\n")
    for command in (["--make-rprivate", "/"], ["--bind", hosts, "/etc/hosts"]):
        subprocess.run(["mount", *command], check=True, timeout=20)
    assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"


def train(nodes, folder, settings, timeout=60):
    def work(node):
        enter(nodes[node], node, folder)
        trainer = make_trainer(1, folder, {"timeout": timeout}, num_nodes=2)
        trainer.fit(module := seeded(Stack), loader(labelled(2)))
        torch.testing.assert_close(module.state_dict(), one_process(Stack, labelled(2)).weights, rtol=1e-5, atol=1e-6)
        (folder / f"interface-{node}").write_text(os.environ["GLOO_SOCKET_IFNAME"])
        trainer.strategy.barrier()

    job = Job(2, folder, work, lambda node, _: {"NODE_RANK": node, "LOCAL_RANK": 0, "WORLD_SIZE": 2, **settings})
    return job.finish(100), job.errors


@pytest.mark.parametrize(
    "settings",
    [{"MASTER_ADDR": "10.77.0.1"}, {"MASTER_ADDR": "node0"}, {"MASTER_ADDR": "node0", "NCCL_SOCKET_IFNAME": "^stub"}],
    ids=["by address", "by name", "as NCCL is told"],
)
def test_two_nodes_find_each_other(nodes, tmp_path, settings):
    codes, errors = train(nodes, tmp_path, settings)
    assert codes == [0, 0], errors
    assert [path.read_text() for path in tmp_path.glob("interface-*")] == ["wire"] * 2


@pytest.mark.slow
def test_an_interface_that_leads_nowhere_gets_an_error_that_names_the_setting(nodes, tmp_path):
    codes, errors = train(nodes, tmp_path, {"MASTER_ADDR": "node0", "NCCL_SOCKET_IFNAME": "stub"}, timeout=5)
    assert codes == [1, 1]
    assert all("Set `GLOO_SOCKET_IFNAME`" in error and "'stub'" in error for error in errors), errors


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", []),
        ("eth", ["eth0", "eth01"]),
        ("=eth0", ["eth0"]),
        ("ib,lo", ["lo", "ib0"]),
        ("^eth", ["ib0"]),
        ("^=eth0", ["eth01", "ib0"]),
    ],
)
def test_nccls_setting_is_read_as_nccl_reads_it(setting, expected):
    assert allowed_by(setting, ["lo", "eth0", "eth01", "ib0"]) == expected
