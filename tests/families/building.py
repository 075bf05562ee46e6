"""Build a small model of a transformers family, with batches on which it trains."""

import copy
import inspect

import lightning as L
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

from families.inputs import guesses
from families.shrinking import shrink

STEPS, MOST_PARAMETERS = 3, 30e6
# A family gets the first head that it has, and this kind of labels.
HEADS = {
    "IMAGE_TEXT_TO_TEXT": "words",
    "SPEECH_SEQ_2_SEQ": "speech",
    "SEQ_TO_SEQ_CAUSAL_LM": "words",
    "MASKED_LM": "words",
    "CAUSAL_LM": "words",
    "CTC": "ctc",
    "ZERO_SHOT_IMAGE_CLASSIFICATION": "pairs",
    "OBJECT_DETECTION": "boxes",
    "SEMANTIC_SEGMENTATION": "pixels",
    **dict.fromkeys(("IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION", "VIDEO_CLASSIFICATION"), "class"),
    "DEPTH_ESTIMATION": None,
}
TABLES = [(getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES"), task) for head, task in HEADS.items()]
TABLES.append((modeling_auto.MODEL_MAPPING_NAMES, None))
FAMILIES = sorted({family for table, _ in TABLES for family in table})


class Family(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        if getattr(output, "loss", None) is not None:
            return output.loss.mean()
        first = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad)
        return (first - 1).tanh().square().mean()  # a plain square would be constant after a norm

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(family):
    """Return the module and its batches. Raise the first failure if no size or guess of inputs works."""
    names, task = next((table[family], task) for table, task in TABLES if family in table)
    architecture, errors = getattr(transformers, names if isinstance(names, str) else names[0]), []
    for narrow, picture in ((True, True), (True, False), (False, True)):
        try:
            module = Family(_model(architecture, family, narrow, picture))
        except Exception as error:
            errors.append(error)
            continue
        for make_batch in guesses(module.model, task):
            try:
                batches = [make_batch(step) for step in range(STEPS)]
                for step, batch in enumerate(batches[:2]):
                    (loss := copy.deepcopy(module).training_step(copy.deepcopy(batch), step)).backward()
                    assert loss.isfinite(), "the loss is not finite"
                return module, batches
            except Exception as error:
                errors.append(error)
    takes = ", ".join(list(inspect.signature(architecture.forward).parameters)[1:4])
    raise errors[0] if errors else NotImplementedError(f"no guess of {takes}")


def _model(architecture, family, narrow, picture):
    config = transformers.CONFIG_MAPPING[family]()
    if not isinstance(config, architecture.config_class):
        config = architecture.config_class()
    shrink(config, narrow, picture)
    with torch.device("meta"):
        count = architecture(copy.deepcopy(config)).num_parameters()
    assert count < MOST_PARAMETERS, f"it still has {count:,} parameters"
    torch.manual_seed(0)
    model = architecture(config)
    for part in model.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():  # a zero would hide the gradients behind it
            nn.init.normal_(parameter, std=0.02)
    return model
