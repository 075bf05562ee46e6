"""Shrink any transformers configuration, going by the names of its fields."""

import contextlib
import itertools
import math
import re

from transformers import PreTrainedConfig, ResNetConfig

VOCABULARY, FIRST_WORD, WIDTH, HEADS = 128, 40, 32, 2
DEPTH = re.compile(r"(n|num)_(\w+_)?layers?|(\w+_)?(en|de)coder_layers|depth|num_blocks")
NOT_DEPTH = re.compile(r".*(conv|feat_extract|shared|dense|nextn|mtp|adapter|query).*")
RANDOM = re.compile(r".*(drop(?!_token)|jitter|noise_scale|mask_(time|feature)_prob|spec_augment|stochastic).*")
# The first pattern that fits a field gives the most that it may be.
COUNTS = {
    r".*vocab_size.*": VOCABULARY,
    r".*(experts_per_tok|top_?k_experts|moe_top_?k|num_selected_experts|moe_k).*|top_k": 2,
    r"n_groups?|topk_group|num_expert_groups|mamba_n_groups|(n|num)_shared_experts": 1,
    r".*(n|num)_(\w+_)?experts": 4,
    r"max_(\w+_)?(position_embeddings|seq_len|sequence_length)|n_positions": 512,
    r".*sparse_step|moe_layer_interval|(attn|expert)_layer_period|full_attention_interval": 2,
    r"(attn|expert)_layer_offset": 1,
    r"mm_tokens_per_image": 4,
    r"max_source_positions": 16,
    r"num_queries|num_query_tokens|num_detection_tokens": 8,
    r"(mamba_)?chunk_size|sliding_window|attention_chunk_size": 8,
}
WIDTHS = {
    r"rotary_dim": WIDTH // HEADS // 2,
    r"(qk|index)_head_dim": WIDTH,
    r".*(head_dim|head_size)|d_kv|d_head|kv_channels|.*lora_rank": WIDTH // HEADS,
    r".*(key_value|kv|kv_attention)_heads|num_query_groups": HEADS,
    r".*heads|n_head|num_head": HEADS,
    r".*(intermediate|ffn|feed_?forward|mlp_dim|d_ff|d_inner|n_inner|dff|mamba_d_ssm).*": 2 * WIDTH,
    r"(?!.*per_layer).*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model)": WIDTH,
    r".*(proj|projection)_(dim|size)": WIDTH,
    r"n_embd|dim|emb_dim|d_embed|lru_width|width|output_dim|hidden_size_per_layer_input": WIDTH,
    r"(mamba_)?d_state|(ssm_)?state_size": 8,
}
# These have no default in some families.
UNSET = {
    "head_dim": WIDTH // HEADS,
    "num_key_value_heads": HEADS,
    "vocab_size": VOCABULARY,
    "n_shared_experts": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "attn_layer_indices": [1],
    "vocabulary_map": {"<image>": 5},
}
STAGES = re.compile(r"hidden_sizes|conv_dim|embed_dims|tdnn_dim")


def shrink(config, narrow, picture, special=None):
    """Cut its depth and vocabulary and switch its randomness off. If `narrow`, cut its widths too."""
    special = {} if special is None else special
    if getattr(getattr(config, "backbone_config", None), "model_type", "").startswith("timm"):
        config.backbone_config = ResNetConfig(out_indices=config.backbone_config.out_indices)
    fields = dict(vars(config))
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            shrink(value, narrow, picture, special)
        elif (new := _shrunk(name, value, fields, narrow, picture, special)) is not value:
            with contextlib.suppress(AttributeError, NotImplementedError):  # a derived field
                setattr(config, name, new)
    for rope in _rope_parameters(config) if narrow else ():
        if "mrope_section" in rope or config.model_type.startswith(("qwen", "glm4v", "glm_ocr", "paddleocr")):
            pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
            rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return config


def _rope_parameters(config):
    return [
        rope for rope in [getattr(config, "rope_parameters", None)] if isinstance(rope, dict) and "rope_type" in rope
    ]


def _shrunk(name, value, fields, narrow, picture, special):
    if RANDOM.fullmatch(name) and isinstance(value, (int, float)):
        return type(value)(0)
    if re.fullmatch(r".*token_(id|index)|(pad|bos|eos|unk|mask)_index", name) and value is not None:
        first = value[0] if isinstance(value, (list, tuple)) else value
        return first if first < 4 else special.setdefault(first, 4 + len(special))
    if name in ("pad_token_id", "decoder_start_token_id"):
        return 0
    if value is None:
        return UNSET.get(name)
    if narrow and (name in ("mamba_d_head", "mamba_head_dim") or (name == "head_dim" and "expand" in fields)):
        return 2 * WIDTH // HEADS
    if type(value) is int:
        return _shrunk_number(name, value, fields, narrow, picture)
    if isinstance(value, (list, tuple)) and value:
        return _shrunk_list(name, value, fields, narrow)
    return value


def _shrunk_number(name, value, fields, narrow, picture):
    if _is_depth(name):
        return min(value, _depth(fields))
    if name == "image_size" and picture:
        patch = fields.get("patch_size")
        return min(value, 4 * patch if type(patch) is int and patch >= 8 else 64)
    if name in ("first_k_dense_replace", "num_dense_layers"):
        return min(value, 1)
    if name == "num_kv_shared_layers":
        return 2
    limits = COUNTS | WIDTHS if narrow else COUNTS
    return min(value, next((most for pattern, most in limits.items() if re.fullmatch(pattern, name)), value))


def _shrunk_list(name, value, fields, narrow):
    if name in ("depths", "encoder_depths", "num_block_repeats", "block_sizes"):
        return [min(depth, 2) for depth in value]
    if narrow and name.endswith("heads"):
        value = [HEADS] * len(value)
    if narrow and STAGES.fullmatch(name):
        return [max(8, width // 8) for width in value]
    if len(value) in [depth for key, depth in fields.items() if _is_depth(key)] and len(value) > _depth(fields):
        # Each kind of layer stays, also one that comes late.
        kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
        return list(itertools.islice(itertools.cycle(kinds), _depth(fields)))
    return value


def _is_depth(name):
    return DEPTH.fullmatch(name) and not NOT_DEPTH.fullmatch(name)


def _depth(fields):
    if "depths" in fields or any(
        len(value or ()) > 1 for name, value in fields.items() if name.endswith("out_indices")
    ):
        return math.inf  # other fields count on its layers
    return 2 if fields.get("is_encoder_decoder") or "patch_size" in fields else 4
