"""Tiny checkpoints. Only their routed experts are quantised, so engines need no other such kernel.

Codes and scales are drawn at random and then multiplied out, which gives transformers the exact
weights of a quantised checkpoint.
"""

import json
import re
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

HIDDEN, WIDTH, EXPERTS, LAYERS, WORDS = 384, 256, 8, 2, 256
SHARED_SETTINGS = {
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "vocab_size": WORDS,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
#: By model type. GLM-4.5 has DeepSeek-V3's router and shared expert, with ordinary attention.
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "norm_topk_prob": True},
    "qwen2_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": WIDTH,
        "norm_topk_prob": False,
    },
    "glm4_moe": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "n_shared_experts": 1,
        "first_k_dense_replace": 0,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 2.5,
    },
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {
        "num_local_experts": EXPERTS,
        "sliding_window": 128,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150000.0,
            "factor": 2.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
    },
    "llama4_text": {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": WIDTH,
        "attn_temperature_tuning": False,
    },
}
GROUP = 64
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def draw_scales(values, *shape):
    """They keep a product's variance near that of its input, and are exact in both half types."""
    typical = 1 / (values.float().std() * values.shape[-1] ** 0.5)
    return (typical * (0.5 + torch.rand(shape))).bfloat16().float()


def spread(scales, like):
    rows, columns = (whole // part for whole, part in zip(like.shape, scales.shape, strict=True))
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def pack_words(codes, bits=4, order=slice(None)):
    """Along the last dimension, into int32."""
    fields = codes.unflatten(-1, (-1, 32 // bits))[..., order].long()
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32).contiguous()


def pack_pairs(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def draw_8_bit(rows, columns, *, dtype, block, scale_name="weight_scale", is_static=False):
    codes = (40 * torch.randn(rows, columns)).clamp(-127, 127).to(dtype)
    scales = draw_scales(codes, rows // (block[0] or rows), columns // (block[1] or columns))
    tensors = {"weight": codes, scale_name: scales if any(block) else scales.reshape(())}
    if is_static:
        tensors["input_scale"] = torch.tensor(2.0**-4)
    return tensors, codes.float() * spread(scales, codes)


def draw_integers(rows, columns, has_zeros, bits=4, group=GROUP):
    middle = 2 ** (bits - 1)
    codes = (middle + 3 / 8 * middle * torch.randn(rows, columns)).round()
    codes = codes.clamp(0, 2 * middle - 1).long()
    shape = rows, columns // group
    zeros = torch.randint(middle - 2, middle + 2, shape) if has_zeros else torch.full(shape, middle)
    return codes, zeros, draw_scales(codes, *shape)


def draw_groups(columns, is_reordered, group=GROUP):
    """The gate and the up projection have the same input, and so the same order."""
    shuffled = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
    return (shuffled if is_reordered else torch.arange(columns)) // group


def draw_gptq(rows, columns, *, is_reordered=False, bits=4, has_order=True, has_zeros=False):
    codes, zeros, scales = draw_integers(rows, columns, has_zeros, bits)
    groups = draw_groups(columns, is_reordered)
    tensors = {
        "qweight": pack_words(codes, bits).T,
        "qzeros": pack_words(zeros.T - 1, bits),
        "scales": scales.T.half(),
    }
    if has_order:
        tensors["g_idx"] = groups.int()
    return tensors, (codes - zeros[:, groups]) * scales[:, groups]


def draw_awq(rows, columns):
    codes, zeros, scales = draw_integers(rows, columns, has_zeros=True)
    tensors = {
        "qweight": pack_words(codes.T, order=AWQ_ORDER),
        "qzeros": pack_words(zeros.T, order=AWQ_ORDER),
        "scales": scales.T.half(),
    }
    return tensors, (codes - spread(zeros, codes)) * spread(scales, codes)


def draw_packed(rows, columns, *, has_zeros=False, bits=4, group=GROUP, is_reordered=False):
    codes, zeros, scales = draw_integers(rows, columns, has_zeros, bits, group)
    groups = draw_groups(columns, is_reordered, group)
    tensors = {
        "weight_packed": pack_words(codes, bits),
        "weight_scale": scales.bfloat16(),
        "weight_shape": torch.tensor([rows, columns]),
    }
    if has_zeros:
        tensors["weight_zero_point"] = pack_words(zeros.T, bits).T
    if is_reordered:
        tensors["weight_g_idx"] = groups.int()
    return tensors, (codes - zeros[:, groups]) * scales[:, groups]


def draw_mxfp4(experts, rows, columns):
    codes = torch.randint(16, (experts, rows, columns // 32, 32))
    exponents = torch.randint(-7, -4, codes.shape[:-1])
    tensors = {
        "blocks": pack_pairs(codes),
        "scales": (exponents + 127).to(torch.uint8),
    }
    return tensors, (E2M1[codes] * 2.0 ** exponents[..., None]).flatten(-2)


def draw_packed_mxfp4(rows, columns):
    tensors, weights = draw_mxfp4(1, rows, columns)
    values, scales = tensors["blocks"][0].flatten(1), tensors["scales"][0]
    return {"weight_packed": values, "weight_scale": scales}, weights[0]


def draw_mxfp8(rows, columns):
    tensors, _ = draw_fp8(rows, columns, block=(1, 32))
    codes, exponents = tensors["weight"], tensors["weight_scale"].log2().round()
    tensors["weight_scale"] = (exponents + 127).to(torch.uint8)
    return tensors, codes.float() * spread(2**exponents, codes)


def draw_nvfp4(rows, columns, *, is_compressed=False):
    """Each projection has a global scale of its own."""
    codes = torch.randint(16, (rows, columns))
    second = (0.5 + torch.rand(())) / 4096
    first = (draw_scales(E2M1[codes], rows, columns // 16) / second).to(torch.float8_e4m3fn)
    values, for_inputs = pack_pairs(codes), torch.tensor(0.01)
    if is_compressed:
        tensors = {"weight_packed": values, "weight_global_scale": 1 / second[None]}
        tensors["input_global_scale"] = 1 / for_inputs[None]
    else:
        tensors = {"weight": values, "weight_scale_2": second, "input_scale": for_inputs}
    return tensors | {"weight_scale": first}, E2M1[codes] * spread(first.float(), codes) * second


def draw_w4afp8(rows, columns):
    codes, _, scales = draw_integers(rows, columns, has_zeros=False, group=128)
    signed = pack_pairs((codes - 8) % 16).view(torch.int8)
    return {"weight": signed, "weight_scale_inv": scales}, (codes - 8) * spread(scales, codes)


def configure_compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return lambda others: {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": others,
    }


def configure_w8a8(kind):
    numbers = {"num_bits": 8, "type": kind, "symmetric": True}
    return configure_compressed(
        f"{kind}-quantized",
        numbers | {"strategy": "channel", "dynamic": False},
        numbers | {"strategy": "token", "dynamic": True},
    )


def configure_packed(is_symmetric, bits=4, group=GROUP, inputs=None, **settings):
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group}
    weights |= {"symmetric": is_symmetric, **settings}
    return configure_compressed("pack-quantized", weights, inputs)


def configure_mx(layout, bits, inputs=None):
    """By default, activations take the type of the weights."""
    weights = {"num_bits": bits, "type": "float", "strategy": "group", "group_size": 32}
    weights |= {"symmetric": True, "scale_dtype": "torch.uint8"}
    return configure_compressed(layout, weights, inputs or weights | {"dynamic": True})


def configure_compressed_nvfp4():
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    weights["symmetric"] = True
    return configure_compressed("nvfp4-pack-quantized", weights, weights | {"dynamic": "local"})


def configure_modelopt(algorithm, **settings):
    settings |= {"quant_method": "modelopt", "quant_algo": algorithm}
    return lambda others: {"ignore": others, **settings}


def configure_mixed(*algorithms):
    """One for each layer."""
    layers = {f"model.layers.{i}.mlp.experts": {"quant_algo": a} for i, a in enumerate(algorithms)}
    return configure_modelopt("MIXED_PRECISION", quantized_layers=layers)


def configure_auto_round(others, bits=4, is_symmetric=True):
    settings = {"bits": bits, "group_size": GROUP, "sym": is_symmetric, "data_type": "int"}
    settings |= {"packing_format": "auto_round:auto_gptq"}
    floats = {name: {"bits": 16, "data_type": "float"} for name in others}
    return {"quant_method": "auto-round", "extra_config": floats, **settings}


def configure_fp8(**settings):
    return lambda others: {"quant_method": "fp8", "ignored_layers": others, **settings}


def configure_gptq(is_reordered, bits=4):
    settings = {"bits": bits, "group_size": GROUP, "sym": True, "desc_act": is_reordered}
    if bits == 8:
        # vLLM's `moe_wna16` would look for a kernel of 8 bits for these.
        settings["dynamic"] = {r"-:.*(self_attn|mlp\.gate$)": {}}
    return lambda others: {"quant_method": "gptq", **settings}


def configure_awq(others):
    settings = {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    return {"quant_method": "awq", "modules_to_not_convert": [*others, "qkv_proj"], **settings}


draw_fp8 = partial(draw_8_bit, dtype=torch.float8_e4m3fn)
draw_static_fp8 = partial(draw_fp8, block=(0, 0), is_static=True)
draw_with_zeros = partial(draw_gptq, has_order=False, has_zeros=True)
FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
#: How to draw a matrix, or one of each layer, and the `quantization_config` given the names of the
#: other linear layers.
FORMATS = {
    "fp8-block": (
        partial(draw_fp8, block=(128, 128), scale_name="weight_scale_inv"),
        configure_fp8(activation_scheme="dynamic", weight_block_size=[128, 128]),
    ),
    "fp8-tensor": (partial(draw_fp8, block=(0, 0)), configure_fp8(activation_scheme="dynamic")),
    "fp8-static": (draw_static_fp8, configure_fp8(activation_scheme="static")),
    "fp8-channel": (partial(draw_fp8, block=(1, 0)), configure_w8a8("float")),
    "int8": (partial(draw_8_bit, dtype=torch.int8, block=(1, 0)), configure_w8a8("int")),
    "gptq": (draw_gptq, configure_gptq(False)),
    "gptq-reordered": (partial(draw_gptq, is_reordered=True), configure_gptq(True)),
    "awq": (draw_awq, configure_awq),
    "w4a16": (draw_packed, configure_packed(True)),
    "w4a16-zeros": (partial(draw_packed, has_zeros=True), configure_packed(False)),
    "mxfp4": (draw_mxfp4, lambda others: {"quant_method": "mxfp4"}),
    "nvfp4": (draw_nvfp4, configure_modelopt("NVFP4", group_size=16)),
    "ct-nvfp4": (partial(draw_nvfp4, is_compressed=True), configure_compressed_nvfp4()),
    "modelopt-fp8": (draw_static_fp8, configure_modelopt("FP8")),
    "modelopt-mixed": ((draw_static_fp8, draw_mxfp8), configure_mixed("FP8", "MXFP8")),
    "ct-mxfp8": (draw_mxfp8, configure_mx("mxfp8-quantized", 8)),
    "ct-mxfp4": (draw_packed_mxfp4, configure_mx("mxfp4-pack-quantized", 4)),
    "ct-mxfp4-fp8": (draw_packed_mxfp4, configure_mx("mxfp4-pack-quantized", 4, FP8_TOKENS)),
    "w8a16": (partial(draw_packed, bits=8), configure_packed(True, bits=8)),
    "w4-fp8": (partial(draw_packed, group=128), configure_packed(True, 4, 128, FP8_TOKENS)),
    "w4afp8": (draw_w4afp8, configure_fp8(quant_method="w4afp8")),
    "gptq-int8": (partial(draw_gptq, bits=8), configure_gptq(False, bits=8)),
    "auto-round": (partial(draw_gptq, has_order=False), configure_auto_round),
    "auto-round-zeros": (draw_with_zeros, partial(configure_auto_round, is_symmetric=False)),
    "auto-round-int8-zeros": (
        partial(draw_with_zeros, bits=8),
        partial(configure_auto_round, bits=8, is_symmetric=False),
    ),
    "w8a16-zeros": (partial(draw_packed, bits=8, has_zeros=True), configure_packed(False, bits=8)),
    "w4a16-reordered": (
        partial(draw_packed, is_reordered=True),
        # compressed-tensors' other name for "group".
        configure_packed(True, actorder="dynamic"),
    ),
}
#: vLLM runs Qwen3 in these formats only with sizes that are multiples of 256.
OTHER_HIDDEN = dict.fromkeys(["w4-fp8", "w4afp8", "ct-mxfp4", "ct-mxfp4-fp8"], 256)


def draw_model(family, hidden):
    settings = SHARED_SETTINGS | FAMILIES[family] | {"hidden_size": hidden}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        drawn = torch.randn(tensor.shape)
        if "norm" in name:
            drawn = 1 + drawn / 8
        elif "bias" in name:
            drawn /= 8
        elif "sinks" in name:
            # The same for every seed, as vLLM 0.26 does not reload them.
            drawn = torch.linspace(-1, 1, len(tensor))
        elif "embed" not in name:
            drawn /= hidden**0.5
        tensor.copy_(drawn.bfloat16())
    return model


def quantise(exact, draw):
    """The tensors of the checkpoint. Those in `exact` become their values."""
    stored = {}
    for name, tensor in exact.items():
        if match := re.search(r"(\d+)\.\w+\.experts\.\d+\.\w+\.weight$", name):
            own = draw if callable(draw) else draw[int(match[1])]
            parts, exact[name] = own(*tensor.shape)
            stored |= {name.removesuffix("weight") + part: t for part, t in parts.items()}
        elif re.search(r"\.experts\.\w+_proj$", name):
            parts, weights = draw(*tensor.mT.shape)
            exact[name] = weights.mT
            stored |= {f"{name}_{part}": t for part, t in parts.items()}
        else:
            stored[name] = tensor.bfloat16()
    return stored


def save(tensors, config, folder):
    folder.mkdir(exist_ok=True)
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def save_tokenizer(folder):
    """Token 7 is the word `w7`."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@dataclass(frozen=True)
class Checkpoint:
    family: str = "qwen3_moe"
    #: A key of `FORMATS`, or None for bfloat16.
    format: str | None = None
    seed: int = 0

    def __str__(self):
        return f"{self.family}-{self.format or 'float'}-{self.seed}"

    def write(self, folder):
        """`model` is for the engine, and `exact` has the same weights in float32."""
        torch.manual_seed(self.seed)
        hidden = OTHER_HIDDEN.get(self.format, HIDDEN)
        draw_model(self.family, hidden).save_pretrained(folder / "exact")
        exact = load_file(folder / "exact/model.safetensors")
        exact = {name: tensor.clone() for name, tensor in exact.items()}
        config = json.loads((folder / "exact/config.json").read_text())
        settings = {"dtype": "bfloat16"}
        if self.format is None:
            stored = {name: tensor.bfloat16() for name, tensor in exact.items()}
        else:
            draw, configure = FORMATS[self.format]
            stored = quantise(exact, draw)
            save(exact, config, folder / "exact")
            others = [
                name.removesuffix(".weight")
                for name, tensor in exact.items()
                if tensor.dim() == 2 and not re.search(r"\.experts\.|embed", name)
            ]
            settings["quantization_config"] = configure(others)
        save(stored, config | settings, folder / "model")
        save_tokenizer(folder / "model")
