"""Steps that loop over a set of strings, on ranks that have different hash seeds, as those of a real launch do."""

import enum
import functools
import os

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from hash_seeds import call_in, other_interpreter
from launching import launch
from lightning_pp import AlignedDataModule
from lightning_pp._compat.sorted_sets import sets_sorted
from lightning_pp.errors import PipelineError
from training import WIDTH, make_trainer, one_process, seeded
from whole_steps import Net, assert_as_stock, error_of, micro_batches_of, padded, run

NAMES = {"left", "right"}
LAYER_TYPES = ["sliding_attention", "full_attention"]
FACTORS = {"left": 1.0, "right": -3.0}
Side = enum.Enum("Side", list(FACTORS))


@pytest.fixture(scope="module")
def address():
    with other_interpreter([["left", "right"], LAYER_TYPES], ["test_set_order"]) as address:
        yield address


def on_two_ranks(address, work, *args):
    def each(folder):
        own = functools.partial(work, folder, *args)
        return call_in(address, own) if os.environ["RANK"] == "1" else own()

    return launch(2, each)


class Named(nn.Linear):
    def forward(self, x, name):
        return super().forward(x) * FACTORS[getattr(name, "name", name)]


class TwoSided(Net):
    def __init__(self, step):
        super().__init__(step)
        self.first, self.named = nn.Linear(WIDTH, WIDTH), Named(WIDTH, WIDTH)
        self.gains = nn.ParameterDict({name: nn.Parameter(torch.randn(WIDTH)) for name in FACTORS})
        self.offsets = {name: torch.randn(WIDTH) for name in FACTORS}


def two_sided():
    batches = padded()
    for batch in batches:
        batch.update(left=batch["x"], right=batch["x"].flip(1).cos(), y_left=batch["y"], y_right=batch["y"].flip(1))
    return batches


def loss_of(net, batch, sides):
    logits = net(batch["x"])
    return F.cross_entropy((logits * sides["left"][..., :3] - 2 * sides["right"][..., :3]).transpose(1, 2), batch["y"])


def by_a_string(net, batch):
    return loss_of(net, batch, {name: net.named(batch["x"], name) for name in NAMES})


def by_an_enum(net, batch):
    return loss_of(net, batch, {name: net.named(batch["x"], Side[name]) for name in NAMES})


def by_a_function(net, batch):
    functions = {"left": torch.sin, "right": torch.cos}
    turns = {name: (net(functions[name](batch["x"])), batch["y"] * (name == "left")) for name in NAMES}
    return sum(F.cross_entropy(logits.transpose(1, 2), labels) for logits, labels in turns.values())


def by_an_entry(net, batch):
    return loss_of(net, batch, {name: net.first(batch[name]) for name in NAMES})


def by_a_number_on_the_batch(net, batch):
    return loss_of(net, batch, {name: net.first(batch["x"] * FACTORS[name]) for name in NAMES})


def by_a_parameter(net, batch):
    return loss_of(net, batch, {name: batch["x"] * net.gains[name] for name in NAMES})


def by_an_attribute(net, batch):
    return loss_of(net, batch, {name: batch["x"] * net.offsets[name] for name in NAMES})


def by_an_activation(net, batch):
    hidden = {"left": net.first(batch["left"]), "right": net.first(batch["right"])}
    return loss_of(net, batch, {name: hidden[name].sin() for name in NAMES})


def by_a_slice(net, batch):
    hidden, columns = net.first(batch["x"]), {"left": slice(0, 3), "right": slice(3, 6)}
    return loss_of(net, batch, {name: hidden[..., columns[name]] for name in NAMES})


def with_its_own_labels(net, batch):
    return sum(F.cross_entropy(net(batch[name]).transpose(1, 2), batch[f"y_{name}"]) for name in NAMES)


def outcome(folder, step):
    """Return the run, or the error."""
    try:
        return run(folder, lambda: TwoSided(step), two_sided(), ranks=2, schedule="1f1b")._replace(module=None)
    except PipelineError as error:
        return str(error)


@pytest.mark.parametrize(
    "step",
    [
        *(by_a_string, by_an_enum, by_a_function, by_an_entry, by_a_number_on_the_batch, by_a_parameter),
        *(by_an_attribute, by_an_activation, by_a_slice, with_its_own_labels),
    ],
)
def test_stages_that_take_other_orders_give_the_stock_result_or_name_the_cause(address, tmp_path, step):
    ours = on_two_ranks(address, outcome, step)[0]
    if isinstance(ours, str):
        assert "PYTHONHASHSEED=0" in ours
    else:
        assert_as_stock(ours, run(tmp_path, lambda: TwoSided(step), two_sided(), strategy="auto"))


def two_denominators(net, batch):
    logits, counted = net(batch["x"]), {"left": batch["mask"], "right": ~batch["mask"]}
    means = {name: (logits.square().sum(-1) * counted[name]).sum() / counted[name].sum() for name in NAMES}
    return means["left"] + 0.1 * means["right"]


def two_ignored_labels(net, batch):
    logits, ignored = net(batch["x"]).transpose(1, 2), {"left": 0, "right": 1}
    means = {name: F.cross_entropy(logits, batch["y"], ignore_index=ignored[name]) for name in NAMES}
    return means["left"] + 0.1 * means["right"]


def pooled(folder, step):
    rows = [{name: value[row] for name, value in batch.items()} for batch in padded(3, samples=8) for row in range(8)]
    data = AlignedDataModule(rows, global_batch_size=8, micro_batch_size=2, shuffle=False)
    net = seeded(lambda: Net(step))
    make_trainer(2, folder, {"stages": 1}, limit_val_batches=0).fit(net, datamodule=data)
    return net.state_dict()


@pytest.mark.parametrize("step", [two_denominators, two_ignored_labels])
def test_replicas_that_take_other_orders_pool_the_same_totals(address, step):
    expected = one_process(lambda: Net(step), padded(3, samples=8), 1).weights
    torch.testing.assert_close(on_two_ranks(address, pooled, step)[0], expected)


class Gemma(L.LightningModule):
    """It computes a rotary embedding for each of `set(config.layer_types)`."""

    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "sliding_window": 4}
        counts = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.Gemma3TextConfig(**sizes, **counts, layer_types=LAYER_TYPES * 2, use_cache=False)
        self.model = transformers.Gemma3ForCausalLM(config)

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def train_gemma(folder, flags):
    batches = list(torch.randint(3, 64, (3, 8, 12), generator=torch.Generator().manual_seed(0)))
    return run(folder, Gemma, batches, **flags)._replace(module=None)


def test_a_model_that_loops_over_its_layer_types_keeps_the_overlap(address, tmp_path):
    ours = on_two_ranks(address, train_gemma, {"ranks": 2})[0]
    assert error_of(ours, train_gemma(tmp_path, {"strategy": "auto"})) < 1e-4
    assert micro_batches_of(ours) == [8] * 3


def test_lockstep_is_not_alarmed_by_a_batch_whose_memory_differs_between_the_stages():
    """Only the last stage has the loader's own tensors: here a slice with gaps, and rows of the module's table."""

    def step(net, batch):
        logits = net(batch["x"] - net.table.mean(0))
        return F.cross_entropy(logits.flatten(0, 1), batch["y"].reshape(-1))

    def work(folder):
        def trained(**options):
            net = seeded(lambda: Net(step))
            net.table = torch.cat([batch["x"] for batch in padded()])
            pairs = zip(net.table.chunk(3), padded(), strict=True)
            batches = [{"x": x, "y": F.pad(batch["y"], (1, 0))[:, 1:]} for x, batch in pairs]
            return run(folder, lambda: net, batches, **options)

        assert_as_stock(trained(ranks=2, micro_batches=1), trained(strategy="auto"))

    launch(2, work)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds = set("PipelineStages".lower())

    def own_kinds(self):
        return [kind for kind in self.kinds]  # noqa: C416

    def forward(self, x, names):
        for name in set(names):
            x = x * 2 + len(name)
        return x

    @staticmethod
    def letters(word):
        return [letter for letter in set(word.lower())]  # noqa: C416

    def needs_a_real_set(self, items):
        return [item for item in set(items) - {1}], type(items) is set  # noqa: C416


def test_only_plain_loops_are_sorted_and_only_during_the_run():
    module, codes = Looping(), [Looping.forward.__code__, Looping.needs_a_real_set.__code__]
    with sets_sorted(module):
        assert module.letters("PipelineStages") == list("aegilnpst") == module.own_kinds()
        module.kinds.add("b")
        assert module.own_kinds()[:3] == ["a", "b", "e"]
        module.kinds = {8, 1, 16}
        assert module.own_kinds() == list(module.kinds)  # numbers have one order in all processes
        assert module.needs_a_real_set({1, 2}) == ([2], True)
        compiled = torch.compile(module, backend="eager", fullgraph=True)
        assert compiled(torch.zeros(()), ("ccc", "a", "bb", "a")) == ((0 * 2 + 1) * 2 + 2) * 2 + 3
    assert [Looping.forward.__code__, Looping.needs_a_real_set.__code__] == codes
    assert not [name for name in (*globals(), *vars(Looping)) if name.startswith("_lightning_pp")]
