"""Two torchrun agents as two machines that share no disk."""

import pytest
import torch

from large import WithAdam
from launching import free_port, launch
from programs import ROOT, output_of, started
from training import labelled, loader, make_trainer, seeded


@pytest.mark.slow
def test_two_nodes_with_separate_folders_train_and_resume_as_one_node_does(tmp_path):
    def agent(node):
        (folder := tmp_path / str(node)).mkdir()
        flags = "--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"
        return started(folder, "-m", "torch.distributed.run", *flags, ROOT / "tests" / "two_nodes.py", "2")

    port = free_port()
    with agent(0) as first, agent(1) as second:
        output_of(first)
        output_of(second)

    def on_one_node(folder):
        module = seeded(lambda: WithAdam(dropout=0.1))
        make_trainer(2, folder, {"micro_batches": 4}, limit_val_batches=0, max_epochs=2).fit(module, loader(labelled()))
        return module.state_dict()

    assert not list((tmp_path / "1").rglob("*.ckpt"))
    expected = launch(2, on_one_node)[0]
    for node in range(2):
        torch.testing.assert_close(torch.load(tmp_path / str(node) / f"weights-{node}.pt"), expected, rtol=0, atol=0)
