"""`generate` gives one device's tokens, in steps and in hooks, and moves no weight."""

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from transformers import Cache, LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

from toy import on_ranks
from training import Module, has_memory, loader, make_trainer, seeded

TOKENS = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1}
SEARCHES = {"greedy": {}, "sampled": {"do_sample": True, "top_k": 10}, "beam": {"num_beams": 3}}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **TOKENS, initializer_range=0.5, tie_word_embeddings=True))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    return T5ForConditionalGeneration(T5Config(**sizes, **TOKENS, decoder_start_token_id=0))


def prompts(count=2):
    return list(torch.randint(2, 64, (count, 4, 6), generator=torch.Generator().manual_seed(1)))


class Writer(Module):
    def __init__(self, make_model=llama, **search):
        super().__init__()
        self.model, self.search, self.written = make_model(), search, []

    def write(self, prompt):
        torch.manual_seed(self.global_step)
        self.written.append(self.model.generate(prompt, max_new_tokens=5, **self.search))
        return self.written[-1]

    def training_step(self, batch, batch_idx):
        return self.model(batch, labels=batch).loss


class InValidation(Writer):
    def validation_step(self, batch, batch_idx):
        self.log("mean", self.write(batch).float().mean())


class InTraining(Writer):
    def training_step(self, batch, batch_idx):
        return super().training_step(self.write(batch).clone(), batch_idx)


class InHook(Writer):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.write(prompts()[0])


class OnRankZero(Writer):
    def on_train_epoch_end(self):
        if rank_zero_only.rank == 0:
            self.write(prompts()[0])


def fitted(layout, make_module, **options):
    def fit(ranks, **flags):
        module = seeded(make_module)
        validation = loader(prompts()) if isinstance(module, InValidation) else None
        make_trainer(ranks, layout.folder, {"timeout": 40, **options}, **flags).fit(
            module, loader(prompts()), validation
        )
        return module

    ours, rank = fit(layout.stages), rank_zero_only.rank
    stock = fit(1, strategy="auto")
    rank_zero_only.rank = rank
    return ours, stock


@on_ranks((2, 1), (3, 1), in_turn=True)
@pytest.mark.parametrize("make_model", [llama, t5])
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("kind", [InValidation, InHook])
def test_the_tokens_are_one_devices(layout, kind, make_model, search):
    ours, stock = fitted(layout, lambda: kind(make_model, **SEARCHES[search]))
    assert len(stock.written) >= 2
    torch.testing.assert_close(ours.written, stock.written)


@on_ranks((2, 1))
def test_training_on_generated_text(layout):
    ours, stock = fitted(layout, lambda: InTraining(**SEARCHES["sampled"]))
    torch.testing.assert_close(ours.written, stock.written)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@on_ranks((2, 1))
def test_rank_0_can_generate_alone(layout):
    ours, stock = fitted(layout, OnRankZero)
    torch.testing.assert_close(ours.written, stock.written if rank_zero_only.rank == 0 else [])


@on_ranks((2, 1))
@pytest.mark.parametrize("kind", [InValidation, InHook])
def test_weights_and_caches_stay_with_their_layers(layout, kind):
    held = set()

    def look(model, args, output):
        if not torch.is_grad_enabled():
            (cache,) = (part for part in output.values() if isinstance(part, Cache))
            weights = [has_memory(layer.mlp.up_proj.weight) for layer in model.model.layers]
            held.add((tuple(weights), tuple(has_memory(layer.keys) for layer in cache.layers)))

    def make_model():
        model = llama()
        model.register_forward_hook(look)
        return model

    module = seeded(lambda: kind(make_model, num_beams=2))
    options = {"cuts": ["model.model.layers.2"], "schedule": "1f1b"}
    trainer = make_trainer(2, layout.folder, options, num_sanity_val_steps=0)
    trainer.fit(module, loader(prompts()), loader(prompts()) if kind is InValidation else None)
    own = tuple((index >= 2) == (rank_zero_only.rank == 0) for index in range(4))
    assert held == {(own, own)}


@on_ranks((2, 1))
def test_prediction_with_a_memory_limit_below_the_weights(layout):
    class Predictor(L.LightningModule):
        def configure_model(self):
            torch.manual_seed(0)
            sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 2}
            self.model = LlamaForCausalLM(LlamaConfig(**sizes, **TOKENS))

        def predict_step(self, batch):
            return self.model.generate(batch, max_new_tokens=4)

    ours = make_trainer(2, layout.folder, {"memory_limit": "12MB"}).predict(Predictor(), loader(prompts()))
    torch.testing.assert_close(
        ours, make_trainer(1, layout.folder, strategy="auto").predict(Predictor(), loader(prompts()))
    )
