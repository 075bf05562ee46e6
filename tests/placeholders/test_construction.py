"""Models that are built without their memory, against the same code run plainly."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision
from torch import nn
from torch.testing import assert_close

from lightning_pp.errors import PipelineError
from lightning_pp.placeholders import paging
from lightning_pp.placeholders.construction import sparing_memory
from lightning_pp.placeholders.meta import leave_meta_device, require_values
from lightning_pp.placeholders.tensors import Placeholder

WIDTH = 32


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(paging, "SMALLEST", 4 * WIDTH * WIDTH)
    monkeypatch.setattr(paging, "RESIDENT", 0)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True), 2)
        self.table, self.head = nn.Embedding(64, WIDTH, padding_idx=3), nn.Linear(WIDTH, 64)
        self.head.weight = self.table.weight
        self.free = nn.Parameter(torch.randn(WIDTH, 2 * WIDTH).t() * 0.02)
        self.register_buffer("mask", torch.ones(64, 64).tril())
        first, second, third, fourth, fifth, sixth, seventh, _ = (layer.weight for layer in self.layers)
        nn.init.trunc_normal_(first, std=1.5)
        nn.init.orthogonal_(second)
        third.data[:4].mul_(3)
        fourth.data.normal_(generator=torch.Generator().manual_seed(5))
        fifth.detach().numpy()[0] = 7
        sixth.data.copy_(seventh.data)
        seventh.data.add_(1)
        self.last = nn.Linear(WIDTH, WIDTH).to(torch.bfloat16)


def llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))


def built(make, context=sparing_memory):
    torch.manual_seed(0)
    with context():
        return make()


def asleep(module):
    large = [p for p in module.parameters() if p.nbytes >= paging.SMALLEST]
    return sum(isinstance(p, Placeholder) for p in large) / len(large)


def values(module):
    return {name: tensor + 0 for name, tensor in (*module.named_parameters(), *module.named_buffers())}


@pytest.mark.parametrize("make", [Assorted, llama])
def test_weights_take_no_memory_and_are_those_of_plain_construction(make):
    module, position = built(make), torch.get_rng_state()
    assert asleep(module) > 0.7
    expected = built(make, torch.enable_grad)
    assert torch.equal(position, torch.get_rng_state())
    assert_close(values(module), values(expected), rtol=0, atol=0)
    assert torch.equal(position, torch.get_rng_state())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_lazy_model_can_be_copied(duplicate):
    assert_close(values(duplicate(built(Assorted))), values(built(Assorted, torch.enable_grad)), rtol=0, atol=0)


def test_no_write_to_a_lazy_weight_is_lost():
    def edit(module):
        module.layers[0].weight.data.mul_(2)
        module.layers[1].weight.data = torch.ones(WIDTH, WIDTH)
        nn.init.zeros_(module.layers[2].weight)
        with torch.no_grad():
            module.layers[3].weight[0] = 5
        module.layers[5].double()
        return module

    assert_close(values(edit(built(Assorted))), values(edit(built(Assorted, torch.enable_grad))), rtol=0, atol=0)


@pytest.mark.parametrize("file_format", ["torch", "safetensors"])
def test_weights_from_a_file_are_read_when_they_are_needed(file_format, tmp_path):
    module, donor, path = built(Assorted), Assorted(), tmp_path / "weights"
    weights = {name: tensor.clone().contiguous() for name, tensor in donor.state_dict().items()}
    safetensors.torch.save_file(weights, path) if file_format == "safetensors" else torch.save(weights, path)
    weights = safetensors.torch.load_file(path) if file_format == "safetensors" else torch.load(path, mmap=True)
    share = asleep(module)
    module.load_state_dict(weights)
    assert asleep(module) == share
    assert_close(module.layers[0].weight + 0, donor.layers[0].weight)
    weights["layers.2.weight"].data.zero_()
    assert_close(module.layers[2].weight + 0, donor.layers[2].weight)
    module.layers[4].weight.detach().copy_(weights["layers.2.weight"])
    assert not module.layers[4].weight.any()
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(PipelineError, match="has been written to since"):
        module.layers[6].weight + 0


def test_parametrizations_positional_generators_and_saving_see_the_real_values(tmp_path):
    def make():
        module = Assorted()
        nn.utils.parametrizations.orthogonal(module.layers[7])
        module.counts = nn.Parameter(torch.poisson(torch.ones(WIDTH, WIDTH), torch.Generator().manual_seed(1)))
        torch.save(module.encoder.state_dict(), tmp_path / "saved")
        module.more = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        return module

    expected = built(make, torch.enable_grad)
    assert_close(values(built(make)), values(expected), rtol=0, atol=0)
    assert_close(torch.load(tmp_path / "saved"), expected.encoder.state_dict(), rtol=0, atol=0)


def test_lazy_weights_can_swap_their_data():
    def swapped(module):
        first, second = module.layers[0].weight, module.layers[1].weight
        first.data, second.data = second.data, first.data
        return values(module)

    assert_close(swapped(built(Assorted)), swapped(built(Assorted, torch.enable_grad)), rtol=0, atol=0)


def test_the_meta_device_is_left_through_the_modules_own_initialisers():
    def make():
        return nn.Sequential(
            nn.Embedding(64, WIDTH), nn.BatchNorm1d(WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(9))
        )

    module = built(make, lambda: torch.device("meta"))
    parameters = list(module.parameters())
    leave_meta_device(module)
    require_values(module)
    assert asleep(module) > 0.7
    assert all(
        before is after and after.requires_grad for before, after in zip(parameters, module.parameters(), strict=True)
    )
    assert_close(values(module), values(built(make, torch.enable_grad)), rtol=0, atol=0)


def test_a_hugging_face_model_leaves_the_meta_device_with_its_own_scale_and_tables():
    module = built(llama, lambda: torch.device("meta"))
    leave_meta_device(module)
    require_values(module)
    assert_close(module.model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)
    assert values(module)["lm_head.weight"].std().item() == pytest.approx(0.02, rel=0.1)


def test_weights_that_have_values_keep_them_beside_meta_ones():
    layer = nn.Linear(WIDTH, WIDTH, device="meta")
    layer.bias = nn.Parameter(torch.full((WIDTH,), 3.0))
    leave_meta_device(layer)
    assert layer.bias.eq(3).all()


@pytest.mark.parametrize("register", ["register_parameter", "register_buffer"])
def test_what_no_initialiser_sets_is_an_error_that_names_it_unless_it_is_loaded(register):
    def make():
        with torch.device("meta"):
            module = nn.Sequential(nn.Linear(2, 2))
            getattr(module[0], register)(
                "gate", nn.Parameter(torch.ones(2)) if "parameter" in register else torch.ones(2)
            )
        leave_meta_device(module)
        return module

    with pytest.raises(PipelineError, match=r"`0.gate` is on the meta device, and Linear does not initialise it"):
        require_values(make())
    module = make()
    module.load_state_dict({"0.gate": torch.full((2,), 4.0)}, strict=False)
    require_values(module)
    assert module[0].gate.tolist() == [4, 4]


@pytest.mark.parametrize("precision", [HalfPrecision("bf16-true"), DoublePrecision()], ids=["bf16", "64"])
def test_a_weight_is_made_again_under_the_default_type_of_its_construction(precision):
    def make():
        with precision.tensor_init_context():
            return nn.ParameterList([torch.randn(64, 64) * 0.02, torch.ones(64, 64), torch.rand(64, 64)])

    module = built(make)
    assert asleep(module) > 0.6
    assert_close(values(module), values(built(make, torch.enable_grad)), rtol=0, atol=0)


def test_weights_that_are_copied_from_one_numpy_buffer_keep_what_it_held_then():
    def load(module):
        buffer = np.empty((WIDTH, WIDTH), np.float32)
        for number, layer in enumerate(module.layers):
            buffer[:] = number
            layer.weight.data.copy_(torch.from_numpy(buffer))
        return module

    for module in (load(built(Assorted)), built(lambda: load(Assorted()))):
        assert [layer.weight.mean().item() for layer in module.layers] == list(range(8))


def test_a_lazy_model_can_be_printed_laid_out_anew_and_tried_before_it_trains():
    def make():
        module = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(5)))
        assert "tensor(" in repr(module[0].weight)
        assert "tensor(" in f"{module[1].weight}"
        return module

    assert built(make).to(memory_format=torch.channels_last)[2].weight.stride(1) == 1
    module, image = built(make), torch.ones(1, 16, 2, 2)
    with torch.inference_mode():
        module(image)
    module(image).sum().backward()


def test_lazy_weights_keep_their_values_beside_meta_ones():
    module = built(llama)
    module.lm_head = nn.Linear(WIDTH, 64, device="meta")
    module.reset_parameters = lambda: [nn.init.zeros_(parameter) for parameter in module.parameters()]
    leave_meta_device(module)
    assert asleep(module.model) > 0.7
    assert_close(values(module.model), values(built(llama, torch.enable_grad).model), rtol=0, atol=0)
