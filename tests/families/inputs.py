"""Guess batches for a transformers model from its `forward` and its configuration. The caller tries each guess."""

import contextlib
import functools
import inspect
import itertools

import torch

from families.shrinking import FIRST_WORD, VOCABULARY

ROWS, WORDS = 4, 8
_SOUND_MASKS = "input_features_mask", "feature_attention_mask"
MEDIA = {"pixel_values", "pixel_values_videos", "input_values", "input_features", "flattened_patches"}


def guesses(model, task):
    """Yield functions from a step to its batch. Those that leave out a model's pictures or sound come last."""
    takes = inspect.signature(model.forward).parameters.keys()
    media = [*_pictures(model.config, takes), *_sounds(model.config, takes)]
    for medium in [*media, dict] if "input_ids" in takes else media:
        for slots in _slots(model, medium) if "input_ids" in takes and medium is not dict else [0]:
            for labelled in (True, False):
                yield functools.partial(_batch, model.config, takes, task if labelled else None, medium, slots)


def _field(config, *names, default=None):
    for part in (getattr(config, "vision_config", None), getattr(config, "audio_config", None), config):
        for name in names:
            if (value := getattr(part, name, None)) is not None:
                return value
    return default


def _pair(size):
    return tuple(size[-2:]) if isinstance(size, (list, tuple)) else (size, size)


def _pictures(config, takes):
    if not (names := [name for name in ("pixel_values", "pixel_values_videos") if name in takes]):
        return
    channels, size = _field(config, "num_channels", default=3), _pair(_field(config, "image_size", default=64))
    patch = _pair(_field(config, "patch_size", default=16))[0]

    def picture(*shape, **others):
        return lambda: {names[0]: torch.randn(shape), **{k: v for k, v in others.items() if k in takes}}

    if "image_grid_thw" in takes:
        grid, frames = torch.tensor([[1, 4, 4]] * ROWS), _field(config, "temporal_patch_size", default=1)
        yield picture(ROWS * 16, channels * frames * patch**2, image_grid_thw=grid)
        yield picture(ROWS * 16, channels, patch, patch, image_grid_thw=grid)
    sizes = {"image_sizes": torch.tensor([size] * ROWS)}
    yield picture(ROWS, channels, *size)
    if "image_sizes" in takes:
        yield picture(ROWS, channels, *size, **sizes)
    yield picture(ROWS, _field(config, "num_frames", "frames_per_clip", default=1), channels, *size, **sizes)
    if isinstance(patch, int):
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(ROWS, -1, -1).contiguous()
        layout = {"image_position_ids": grid, "pixel_position_ids": grid, "spatial_shapes": torch.full((ROWS, 2), 6)}
        yield picture(ROWS, 36, channels * patch**2, pixel_attention_mask=torch.ones(ROWS, 36).long(), **layout)


def _sounds(config, takes):
    config = getattr(config, "encoder_config", config)
    bins = _field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    frames = 2 * _field(config, "max_source_positions", default=16)
    shapes = {
        "input_values": [(1920,), (1, 1920), (_field(config, "max_length", default=32), bins)],
        "input_features": [(bins, frames), (frames, bins)],
    }
    for name in sorted(shapes.keys() & takes):
        for shape in shapes[name]:
            masks = {key: torch.ones(ROWS, frames).long() for key in takes if key.endswith(_SOUND_MASKS)}
            yield lambda name=name, shape=shape, masks=masks: {name: torch.randn(ROWS, *shape), **masks}


def _slot_token(config, medium):
    kind = "image" if "pixel_values" in medium else "audio"
    return _field(config, f"{kind}_token_id", f"{kind}_token_index")


def _slots(model, medium):
    """Guess how many tokens of a row stand for its picture or sound."""
    counts = []
    if _slot_token(model.config, given := medium()) is not None:
        with contextlib.suppress(Exception), torch.no_grad():  # then the guess was wrong
            encode = model.get_image_features if "pixel_values" in given else model.get_audio_features
            features = encode(**given)
            features = getattr(features, "pooler_output", features)
            parts = features if isinstance(features, (list, tuple)) else [features]
            counts.append(sum(part.numel() // part.shape[-1] for part in parts) // ROWS)
        counts.append(_field(model.config, "num_query_tokens", default=4))
    return [*counts, 0]


def _batch(config, takes, task, medium, slots, step):
    torch.manual_seed(step)
    batch, words = medium(), torch.randint(FIRST_WORD, VOCABULARY, (ROWS, WORDS + step))
    mask = torch.ones_like(words)
    for row in range(0, ROWS, 2) if step % 2 else ():  # transformers takes another path for a batch with padding
        mask[row, -row - 1 :] = 0
    labels = words.masked_fill(mask == 0, -100)
    if "input_ids" in takes and (not batch or task not in ("speech", "ctc", "class")):
        opening = torch.full((ROWS, slots), _slot_token(config, batch) if slots else 0)
        batch |= {"input_ids": torch.cat([opening, words], 1), "attention_mask": torch.cat([opening * 0 + 1, mask], 1)}
        labels = torch.cat([opening * 0 - 100, labels], 1)
        if slots and "mm_token_type_ids" in takes:
            batch["mm_token_type_ids"] = torch.cat([opening * 0 + 1, mask * 0], 1)
    targets = {
        "words": {"labels": labels},
        "speech": {"labels": labels},
        "ctc": {"labels": words[:, :2] % 20 + 5},
        "class": {"labels": words[:, 0] % 2},
        "pixels": {"labels": torch.randint(2, (ROWS, 64, 64))},
        "boxes": {"labels": [_boxes(count) for count in itertools.islice(itertools.cycle([1, 3]), ROWS)]},
        "pairs": {"return_loss": True},
    }
    return batch | targets.get(task, {"decoder_input_ids": words} if "decoder_input_ids" in takes else {})


def _boxes(count):
    return {"class_labels": torch.randint(2, (count,)), "boxes": 0.2 + 0.3 * torch.rand(count, 4)}
