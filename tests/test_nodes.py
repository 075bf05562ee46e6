"""Two torchrun agents as two machines that share no disk."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch

from large import WithAdam
from launching import DEADLINE, launch
from training import labelled, loader, make_trainer, seeded

TESTS = Path(__file__).parent


def test_two_nodes_with_separate_folders_train_and_resume_as_one_node_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(TESTS.parent), "GLOO_SOCKET_IFNAME": "lo"}
    agents = []
    for node in range(2):
        (folder := tmp_path / str(node)).mkdir()
        flags = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command = [sys.executable, "-m", "torch.distributed.run", *flags, TESTS / "two_nodes.py", "2"]
        agents.append(subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True))
    try:
        assert [agent.wait(DEADLINE) for agent in agents] == [0, 0]
    finally:
        for agent in (agent for agent in agents if agent.poll() is None):
            os.killpg(agent.pid, signal.SIGTERM)

    def on_one_node(folder):
        module = seeded(lambda: WithAdam(dropout=0.1))
        make_trainer(2, folder, {"micro_batches": 4}, limit_val_batches=0, max_epochs=2).fit(module, loader(labelled()))
        return module.state_dict()

    assert not list((tmp_path / "1").rglob("*.ckpt"))
    expected = launch(2, on_one_node)[0]
    for node in range(2):
        torch.testing.assert_close(torch.load(tmp_path / str(node) / f"weights-{node}.pt"), expected, rtol=0, atol=0)
