"""Architectures as the transformers package ships them, tiny and randomly initialised."""

import pytest
import torch
import transformers

from families.building import build
from families.comparing import TOLERANCES, compare, worst_difference
from training import Module, assert_same, one_process, pipelined

SIZE = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
GPT2 = {"vocab_size": 32, "n_embd": 16, "n_layer": 4, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
MODELS = {
    "tied, with a cache": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**GPT2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    ),
    "router losses from hooks": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZE, num_key_value_heads=1, num_local_experts=3, output_router_logits=True)
    ),
    "encoder and decoder": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(**T5, dropout_rate=0, decoder_start_token_id=0)
    ),
}


class Wrapped(Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss


# NLLB's experts have a capacity that all rows share, and DETR matches its boxes on the host. PaliGemma attends in
# another way where a batch has no padding, so a row's logits depend on whether other rows are padded.
OVERLAPS = {
    **dict.fromkeys(("gemma4_unified_text", "whisper"), True),
    **dict.fromkeys(("nllb-moe", "detr", "paligemma"), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", OVERLAPS)
def test_a_family_of_the_sweep_has_the_stock_trainers_gradients(family):
    verdict, rung, detail = compare(*build(family))
    assert verdict == "same", detail
    assert (rung < 4) == OVERLAPS[family], detail


def test_the_sweep_sees_a_gradient_that_is_one_percent_off():
    expected = [{"large": torch.ones(4), "small": torch.full((4,), 0.01)}]
    error, place = worst_difference([{**expected[0], "small": torch.full((4,), 0.0101)}], expected)
    assert (error > TOLERANCES[torch.float32], place) == (True, "small at step 0")


def text(step):
    """transformers takes another path for a batch with padding, which the first has not."""
    tokens = torch.randint(3, 32, (4, 6 + step), generator=torch.Generator().manual_seed(step))
    mask = torch.ones_like(tokens)
    mask[::2, -2:] = 1 - step % 2
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_in_one_process(name):
    def share_held(module):
        return sum(p.numel() for p in module.trainer.optimizers[0].state) / sum(p.numel() for p in module.parameters())

    make, batches = lambda: Wrapped(MODELS[name]()), [text(step) for step in range(3)]
    results = pipelined(make, batches, observe=share_held, micro_batches=2)
    assert_same(results, one_process(make, batches, 1))
    assert max(result.observed for result in results) < 0.8
