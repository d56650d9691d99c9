"""The formats that make_quantised_fixtures.py writes, each through the library that defines it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from auto_round import AutoRound
from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.quant_scheme import MXFP4, MXFP8, NVFP4
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.config import GPTQConfig
from gptqmodel.quantization.gptq import GPTQ
from gptqmodel.utils.model import (
    convert_gptq_v1_to_v2_format_module,
    convert_gptq_v2_to_v1_format_module,
)
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.export.unified_export_hf import pack_quantized_weights
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ByT5Tokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
)
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

GROUP = 32
BLOCK = [16, 32]

Tensors = dict[str, torch.Tensor]
# The tensors, by what follows a projection's name, and the library's decoding of them in float32.
Packed = tuple[Tensors, torch.Tensor]


@dataclass(frozen=True)
class Format:
    # The keys that it adds to config.json.
    config: dict[str, Any]
    # Takes a matrix as [out, in], and inputs to calibrate with.
    pack: Callable[[torch.Tensor, torch.Tensor], Packed]
    model_type: str = "qwen3_moe"
    # The JSON files that go beside config.json, by name.
    side_files: dict[str, Any] = field(default_factory=dict)


def make_linear(weight: torch.Tensor) -> Any:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight.clone()
    return linear


def make_model(model_type: str) -> Any:
    """For the libraries that write their configuration only when they export a whole model."""
    config = AutoConfig.for_model(
        model_type,
        vocab_size=GROUP,
        hidden_size=GROUP,
        intermediate_size=GROUP,
        moe_intermediate_size=GROUP,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_experts=2,
        num_experts_per_tok=2,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    return model


def read_exported(folder: str) -> tuple[dict[str, Any], Path]:
    """The quantisation's key of the config.json below `folder`, and the path of that file."""
    (path,) = Path(folder).rglob("config.json")
    return {"quantization_config": json.loads(path.read_text())["quantization_config"]}, path


def observe(
    values: torch.Tensor, args: Any, global_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and zero points that compressed-tensors gives to each block's range."""
    rows, depth = {
        "tensor": values.shape,
        "channel": (1, values.shape[1]),
        "group": (1, args.group_size),
        "tensor_group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    blocks = values.unflatten(1, (-1, depth)).unflatten(0, (-1, rows))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    if args.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    return scale.bfloat16(), zero


def decode_compressed_fp4(stored: Tensors) -> torch.Tensor:
    """The steps of `decompress`, which rounds NVFP4 to bfloat16 and does not take MXFP4."""
    packed, scales = stored["weight_packed"], stored["weight_scale"]
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    if scales.dtype == torch.uint8:
        scales = decompress_mx_scale(scales)
    return dequantize(values, scales.float(), global_scale=stored.get("weight_global_scale"))


def compressed(storage: str, inputs: dict[str, Any] | None = None, **weights: Any) -> Format:
    scheme = QuantizationScheme(
        targets=["Linear"],
        weights=QuantizationArgs(**weights),
        input_activations=inputs and QuantizationArgs(**inputs),
        format=storage,
    )
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=storage,
        quantization_status="compressed",
        ignore=["re:.*mlp.gate$"],
    )
    compressor = BaseCompressor.get_value_from_registry(storage)

    def pack(weight: torch.Tensor, samples: torch.Tensor) -> Packed:
        state, order = {"weight": weight}, torch.arange(weight.shape[1])
        if scheme.weights.actorder == "group":
            order = samples.norm(dim=0).argsort(descending=True)
            state["weight_g_idx"] = (order.argsort() // GROUP).int()
        if scheme.weights.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(*weight.aminmax())
            state["input_global_scale"] = generate_gparam(*samples.aminmax())
        state["weight_scale"], state["weight_zero_point"] = observe(
            weight[:, order], scheme.weights, state.get("weight_global_scale")
        )
        if inputs and not inputs["dynamic"]:
            state["input_scale"], _ = observe(samples, scheme.input_activations)
        stored = compressor.compress(state, scheme)
        tensors = {f".{name}": tensor for name, tensor in stored.items()}
        if "fp4" in storage:
            return tensors, decode_compressed_fp4(stored)
        if storage == "mxfp8-quantized":
            # bfloat16 holds the product of an E4M3 value and a power of two exactly.
            return tensors, compressor.decompress(stored, scheme)["weight"].float()
        exact = stored | {"weight_scale": stored["weight_scale"].float()}
        return tensors, compressor.decompress(exact, scheme)["weight"]

    return Format({"quantization_config": config.model_dump(mode="json")}, pack)


def compressed_preset(storage: str, preset: dict[str, Any]) -> Format:
    inputs, weights = (preset[key].model_dump() for key in ("input_activations", "weights"))
    return compressed(storage, inputs, **weights)


def modelopt(preset: dict[str, Any]) -> Format:
    def pack(weight: torch.Tensor, samples: torch.Tensor) -> Packed:
        model = torch.nn.Sequential(make_linear(weight.bfloat16()))
        mtq.quantize(model, preset, lambda model: model(samples.bfloat16()))
        pack_quantized_weights(model, torch.bfloat16)
        tensors = {
            f".{name}": tensor
            for name, tensor in model[0].state_dict().items()
            if "_quantizer." not in name
        }
        values, scales = tensors[".weight"], tensors[".weight_scale"]
        if values.dtype == torch.float8_e4m3fn:
            return tensors, from_quantized_weight(values, scales, "fp8", torch.float32)
        return tensors, NVFP4QTensor(weight.shape, torch.float32, values).dequantize(
            scale=scales,
            double_scale=tensors[".weight_scale_2"],
            block_sizes=model[0].weight_quantizer.block_sizes,
        )

    whole = make_model("qwen3_moe")
    mtq.quantize(whole, preset, lambda model: model(torch.arange(GROUP)[None]))
    with TemporaryDirectory() as folder:
        export_hf_checkpoint(whole, export_dir=folder)
        config, path = read_exported(folder)
        side = path.with_name("hf_quant_config.json")
        return Format(config, pack, side_files={side.name: json.loads(side.read_text())})


def auto_round(packing: str, *, sym: bool) -> Format:
    def pack(weight: torch.Tensor, _: torch.Tensor) -> Packed:
        rows, depth = weight.shape
        quantise = quant_tensor_sym if sym else quant_tensor_asym
        rounded, scales, zeros = quantise(weight, bits=4, group_size=GROUP)
        module_class = dynamic_import_quant_linear_for_packing(packing, 4, GROUP, sym)
        module = module_class(4, GROUP, depth, rows, bias=False)
        module.device = "cpu"
        zeros = zeros if sym else zeros.view(rows, -1)
        module.pack(make_linear(rounded), scales.view(rows, -1), zeros, device="cpu")
        tensors = {f".{name}": tensor for name, tensor in module.state_dict().items()}
        # The module decodes its weights only within a product.
        return tensors, module.float()(torch.eye(depth)).T

    # The model is dense, as AutoRound would alter transformers' class of experts for all formats.
    # It insists on a tokenizer, and this one has no files.
    model, tokenizer = make_model("qwen3"), ByT5Tokenizer()
    # Without iterations, it rounds to the nearest value and needs no data.
    settings = {"bits": 4, "group_size": GROUP, "sym": sym, "iters": 0, "disable_opt_rtn": True}
    # If all modules had 4 bits and zero points, it would pack them as AWQ does.
    wider = {"model.layers.0.self_attn.o_proj": {"bits": 8}}
    with TemporaryDirectory() as folder:
        whole = AutoRound(model, tokenizer, layer_config=wider, device_map="cpu", **settings)
        whole.quantize_and_save(folder, format=packing)
        config, _ = read_exported(folder)
    if config["quantization_config"]["packing_format"] != packing:
        raise SystemExit(f"AutoRound wrote {config} in place of the packing {packing}")
    return Format(config, pack)


def gptq(version: str, *, bits: int = 4, sym: bool = False, desc_act: bool = False) -> Format:
    settings = {"bits": bits, "group_size": GROUP, "sym": sym, "desc_act": desc_act}
    config = GPTQConfig(**settings, format=version, act_group_aware=False, offload_to_disk=False)

    def pack(weight: torch.Tensor, samples: torch.Tensor) -> Packed:
        linear = make_linear(weight)
        solver = GPTQ(linear, config)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(samples[None], linear(samples)[None])
        rounded, scales, zeros, groups, *_ = solver.quantize()
        if not sym and not (zeros == 0).any():
            raise SystemExit("no zero point is 0, which is the one that borrows in version 1")
        module = TorchLinear(
            **settings, in_features=linear.in_features, out_features=linear.out_features
        )
        module.pack_original(make_linear(rounded), scales, zeros, groups)
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(module, config)
        names = ("qweight", "qzeros", "scales", "g_idx")
        tensors = {f".{name}": getattr(module, name).clone() for name in names}
        if version == "gptq":
            convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
        module.scales = module.scales.float()
        return tensors, module.dequantize_weight().T

    # `meta` records how the library ran, on which machine.
    stated = {key: value for key, value in config.to_dict().items() if key != "meta"}
    return Format({"quantization_config": stated}, pack)


def awq() -> Format:
    def pack(weight: torch.Tensor, _: torch.Tensor) -> Packed:
        settings = SimpleNamespace(w_bit=4, group_size=GROUP, zero_point=True)
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, weight)
        module = WQLinear_GEMM.from_linear(
            make_linear(rounded), 4, GROUP, scales=scales.T, zeros=zeros.T
        )
        tensors = {f".{name}": tensor for name, tensor in module.state_dict().items()}
        decoded = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, GROUP)
        return tensors, decoded.T

    config = AwqConfig(q_group_size=GROUP, w_bit=4, version="gemm")
    return Format({"quantization_config": config.to_transformers_dict()}, pack)


def decode_fp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def fp8(scale_fmt: str) -> Format:
    config = FineGrainedFP8Config(weight_block_size=BLOCK, scale_fmt=scale_fmt)
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def pack(weight: torch.Tensor, _: torch.Tensor) -> Packed:
        tensors = quantiser.convert({".weight": weight})
        return tensors, decode_fp8(tensors[".weight"], tensors[".weight_scale_inv"])

    return Format({"quantization_config": config.to_dict()}, pack)


def pack_mx(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers decodes FP4 itself, but packs it with a GPU kernel that it downloads."""
    scales, values = to_mx(weight.contiguous(), torch.float4_e2m1fn_x2, GROUP)
    return values.view(torch.uint8), scales.view(len(weight), -1)


def fp4_experts() -> Format:
    def pack(weight: torch.Tensor, _: torch.Tensor) -> Packed:
        values, scales = pack_mx(weight)
        values = values.view(torch.int8)
        return {".weight": values, ".scale": scales}, decode_fp8(values, scales)

    return Format(fp8("ue8m0").config | {"expert_dtype": "fp4"}, pack)


def mxfp4() -> Format:
    def pack(weight: torch.Tensor, _: torch.Tensor) -> Packed:
        values, scales = pack_mx(weight)
        blocks, scales = values.unflatten(1, (-1, GROUP // 2)), scales.view(torch.uint8)
        decoded = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, decoded[0].T

    return Format({"quantization_config": Mxfp4Config().to_dict()}, pack, "gpt_oss")


E4M3: dict[str, Any] = {"num_bits": 8, "type": "float"}
INT8: dict[str, Any] = {"num_bits": 8, "type": "int"}
INT4: dict[str, Any] = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
TOKENS = {"strategy": "token", "dynamic": True}
GROUPS = {"strategy": "group", "group_size": GROUP, "dynamic": True}
STATIC = {"strategy": "tensor", "dynamic": False}

FORMATS = {
    "auto-round-gptq": auto_round("auto_round:auto_gptq", sym=True),
    "auto-round-zeros": auto_round("auto_round", sym=False),
    "autoawq-gemm": awq(),
    "compressed-fp8-block": compressed(
        "float-quantized", E4M3 | GROUPS, **E4M3, strategy="block", block_structure=BLOCK
    ),
    "compressed-fp8-channel": compressed(
        "float-quantized", E4M3 | TOKENS, **E4M3, strategy="channel"
    ),
    "compressed-fp8-tensor": compressed(
        "float-quantized", E4M3 | STATIC, **E4M3, strategy="tensor"
    ),
    "compressed-int4": compressed("pack-quantized", **INT4),
    "compressed-int4-fp8": compressed("naive-quantized", E4M3 | TOKENS, **INT4),
    "compressed-int4-order": compressed("pack-quantized", **INT4, actorder="group"),
    "compressed-int4-zeros": compressed("pack-quantized", **INT4, symmetric=False),
    "compressed-int8": compressed("int-quantized", INT8 | TOKENS, **INT8, strategy="channel"),
    "compressed-mxfp4": compressed_preset("mxfp4-pack-quantized", MXFP4),
    "compressed-mxfp8": compressed_preset("mxfp8-quantized", MXFP8),
    "compressed-nvfp4": compressed_preset("nvfp4-pack-quantized", NVFP4),
    "compressed-w8a16": compressed("pack-quantized", **INT4 | INT8),
    "compressed-w8a16-zeros": compressed("pack-quantized", **INT4 | INT8, symmetric=False),
    "gptqmodel-v1": gptq("gptq"),
    "gptqmodel-v1-8-bits": gptq("gptq", bits=8),
    "gptqmodel-v1-order": gptq("gptq", sym=True, desc_act=True),
    "gptqmodel-v1-symmetric": gptq("gptq", sym=True),
    "gptqmodel-v2": gptq("gptq_v2"),
    "modelopt-fp8": modelopt(mtq.FP8_DEFAULT_CFG),
    "modelopt-nvfp4": modelopt(mtq.NVFP4_DEFAULT_CFG),
    "transformers-fp4": fp4_experts(),
    "transformers-fp8": fp8("float"),
    "transformers-fp8-ue8m0": fp8("ue8m0"),
    "transformers-mxfp4": mxfp4(),
}
