import lightning as L
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_pp import plan


@pytest.mark.slow
def test_a_large_model_does_not_crowd_one_stage_for_a_little_speed():
    class Llama(L.LightningModule):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "num_key_value_heads": 8}
            self.model = LlamaForCausalLM(LlamaConfig(num_attention_heads=16, use_cache=False, **sizes))
            for parameter in self.parameters():
                parameter.requires_grad_(parameter.ndim == 1)

        def training_step(self, batch, batch_idx):
            return self.model(batch, labels=batch).loss

    with torch.device("meta"):
        module = Llama()
    found = plan(module, torch.zeros(4, 16, dtype=torch.long), stages=4, micro_batches=4)
    held = [stage.parameters for stage in found.stages]
    assert max(held) < 0.32 * sum(held)  # the embedding and the head together would be 0.32 before any block
