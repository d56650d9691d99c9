"""`moe_mlir.Experts` as an engine uses it: who owns what, and what is refused."""

import copy
import pickle
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from expert_cases import BLOCK_FP8, GPTQ, NVFP4, W8A16, Case, get_bits, transposed
from expert_targets import move
from harness import FIXTURES
from moe_mlir import Experts, ExpertsConfig, Format, Layer, MoeError, Options, Routing

OPTIONS = Options(chunk_tokens=16)
SIZES = 5, 64, 32


class Setup:
    def __init__(self, device, **keywords):
        self.case = Case(SIZES, **keywords)
        self.tensors = {name: move(tensor, device) for name, tensor in self.case.tensors.items()}
        self.experts = Experts(self.tensors, self.case.config, options=OPTIONS)
        self.host_inputs = self.case.draw_inputs(9)
        self.inputs = [tensor.to(device, copy=True) for tensor in self.host_inputs]

    def check(self, output):
        self.case.check(output.cpu(), self.host_inputs)

    def run(self, **keywords):
        return self.experts(*self.inputs, **{"tensors": self.tensors} | keywords)


@pytest.mark.quick
def test_change_to_the_weights_shows_in_the_next_call(device):
    setup = Setup(device)
    for _ in range(4):
        setup.check(setup.run())
        setup.tensors["down"][0] *= -2
        setup.case.weights["down"][0] *= -2


def test_one_object_serves_every_layer(device):
    """Calls that come again are replayed as graphs, which must not mix the layers up."""
    first, second = Setup(device), Setup(device, seed=1)
    second.inputs, second.host_inputs = first.inputs, first.host_inputs
    out = torch.empty_like(first.inputs[0])
    for setup in [first, second] * 4:
        setup.check(first.run(tensors=setup.tensors, out=out))


def test_experts_are_made_from_meta_tensors_and_keep_none(device):
    setup = Setup(device, arrange=transposed)
    outlines = {name: tensor.to("meta") for name, tensor in setup.tensors.items()}
    experts = Experts(outlines, setup.case.config, device=device, options=OPTIONS)
    assert experts.fits(setup.tensors)
    setup.check(experts(*setup.inputs, tensors=setup.tensors))
    assert copy.deepcopy(experts) is experts
    with pytest.raises(TypeError, match="cannot pickle"):
        pickle.dumps(experts)


@pytest.mark.parametrize("scheme", [None, GPTQ], ids=["bf16", "gptq"])
def test_row_of_packed_weights_is_a_whole_expert(device, scheme):
    setup = Setup(device, packed=True, scheme=scheme)
    packed = setup.experts.pack(setup.tensors)
    assert packed.shape == setup.experts.packed_shape
    assert (len(packed), packed.dtype) == (5, torch.uint8)
    assert setup.experts.tensor_names == ("packed",)
    order = torch.tensor([3, 3, 0, 4, 1])
    packed.copy_(packed[order])
    setup.case.weights = {name: weights[order] for name, weights in setup.case.weights.items()}
    setup.check(setup.run(tensors={"packed": packed}))
    for name, tensor in setup.experts.unpack(packed).items():
        assert tensor.stride() == setup.tensors[name].stride()
        assert torch.equal(get_bits(tensor), get_bits(setup.tensors[name][order]))


def test_repacking_keeps_the_address(device):
    old, new = Setup(device, packed=True), Setup(device, packed=True, seed=1)
    packed = old.experts.pack(old.tensors)
    assert old.experts.pack(new.tensors, out=packed) is packed
    assert torch.equal(packed, new.experts.pack(new.tensors))
    new.check(new.run(tensors={"packed": packed}))
    old.experts.unpack(packed, out=old.tensors)
    assert all(torch.equal(old.tensors[name], new.tensors[name]) for name in old.tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_captured_graph_sees_new_weights(is_packed):
    old, new = Setup("cuda", packed=is_packed), Setup("cuda", packed=is_packed, seed=1)
    new.host_inputs = old.host_inputs
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = old.run(
            tensors={"packed": old.experts.pack(old.tensors)} if is_packed else old.tensors
        )
    for setup in (old, new):
        for name, tensor in setup.tensors.items():
            old.tensors[name].copy_(tensor)
        graph.replay()
        setup.check(output)


@pytest.mark.parametrize("name", ["fp8", "int8", "w4a16", "w4a8"])
def test_quantising_gives_the_bits_of_the_loader(emit, name):
    model = FIXTURES / "qwen3_moe-fused/model"
    module = emit(model, "--target=cpu", "--experts-only", "--max-tokens=16", f"--quantize={name}")
    stored = load_file(model / "model.safetensors")
    tensors = {key: stored[f"model.layers.0.mlp.experts.{key}_proj"] for key in ("gate_up", "down")}
    experts = Experts(tensors, ExpertsConfig(top_k=2, packed=True, quantize=name), options=OPTIONS)
    packed = experts.pack(tensors)
    inputs = Case((9, 64, 32)).draw_inputs(16)
    expected = Layer.from_module(module, model)(*inputs)
    assert torch.equal(experts(*inputs, tensors={"packed": packed}), expected)
    with pytest.raises(MoeError, match="originals cannot be unpacked"):
        experts.unpack(packed)


def test_out_is_filled_wherever_it_lies(device):
    setup = Setup(device)
    x = setup.inputs[0]
    for out in (
        torch.empty_like(x),
        x.new_empty(64, 9).T,
        x.new_empty(9 * 64 + 1)[1:].view(9, 64),
        x,
    ):
        assert setup.run(out=out) is out
        setup.check(out)
    with pytest.raises(ValueError, match=r"expected 'out' to be torch.bfloat16 \[9, 64\]"):
        setup.run(out=x[:8])


def test_uncombined_output_has_a_dimension_of_choices(device):
    setup = Setup(device, combine=False)
    out = setup.inputs[0].new_empty(9, 2, 64)
    assert setup.run(out=out) is out
    setup.check(out)
    empty = setup.experts(*(tensor[:0] for tensor in setup.inputs), tensors=setup.tensors)
    assert empty.shape == (0, 2, 64)


def test_declared_types_cost_no_op_of_torchs(device):
    setup = Setup(device, ids_dtype=torch.int64, routing_dtype=torch.bfloat16, scale=2.0)
    out = torch.empty_like(setup.inputs[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        setup.run(out=out)
    assert [event.name for event in profile.events() if event.name.startswith("aten::")] == []
    setup.check(out)


def test_other_types_of_routing_are_converted(device):
    setup = Setup(device)
    x, ids, weights = setup.inputs
    ids = torch.where(ids < 0, 2**32, ids.long())
    setup.check(setup.experts(x, ids, weights.double(), tensors=setup.tensors))


def test_call_is_one_op_to_whatever_watches(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    seen, setup = [], Setup(device, arrange=transposed)
    with Recorder():
        output = setup.run()
    assert seen == ["moe_mlir.forward.in_place"]
    setup.check(output)
    setup.check(torch.compile(setup.run, fullgraph=True, backend="aot_eager")())
    weights = [setup.tensors["gate_up"], setup.tensors["down"].contiguous()]
    with pytest.raises(ValueError, match="'down' is not like the tensor"):
        torch.ops.moe_mlir.forward.in_place(setup.inputs, weights, setup.experts._key)


def test_gradient_of_the_weights_is_refused():
    setup = Setup("cpu")
    setup.tensors["down"].requires_grad_()
    with pytest.raises(MoeError, match="computes no gradients"):
        setup.run().sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda down: None, "the tensors have no 'down'"),
        (transposed, r"strides \[2048, 32, 1\] on cpu, found .* strides \[2048, 1, 64\]"),
        (lambda down: down.half(), "to be bfloat16 .* found float16"),
        (lambda down: down[:4], r"found bfloat16 \[4, 64, 32\]"),
        (lambda down: down.to("meta"), "on meta"),
    ],
)
def test_call_refuses_other_tensors(change, message):
    setup = Setup("cpu")
    setup.tensors["down"] = change(setup.tensors["down"])
    assert not setup.experts.fits(setup.tensors)
    with pytest.raises(ValueError, match=message):
        setup.run()


def test_memory_that_is_read_is_never_written():
    setup = Setup("cpu")
    with pytest.raises(MoeError, match="must not overlap the parameter 'down'"):
        setup.run(out=setup.tensors["down"].view(-1)[: 9 * 64].view(9, 64))
    with pytest.raises(MoeError, match="in place; set packed=True"):
        setup.experts.pack(setup.tensors)
    setup = Setup("cpu", packed=True, arrange=lambda tensor: tensor[:1].expand(tensor.shape))
    packed = setup.experts.pack(setup.tensors)
    with pytest.raises(MoeError, match="whose elements share memory"):
        setup.experts.unpack(packed, out=setup.tensors)
    down = packed.view(-1).view(torch.bfloat16)[: 64 * 32].view(1, 64, 32).expand(5, -1, -1)
    with pytest.raises(MoeError, match="must not overlap the parameter 'down'"):
        setup.experts.pack(setup.tensors | {"down": down}, out=packed)


def zeros(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("scheme", "tensors", "config", "message"),
    [
        (None, {"down": None}, {}, "has no tensor 'down'"),
        (None, {"down": zeros(5, 64, 31)}, {}, r"found \[5, 64, 64\] and \[5, 64, 31\]"),
        (None, {"w3": zeros(5)}, {}, "unused tensor 'w3'"),
        (None, {"down_scales": zeros(5, 1, 1)}, {}, "unused tensor 'down_scales'"),
        (None, {"correction": zeros(5)}, {}, "unused tensor 'correction'"),
        (None, {"router": zeros(5, 64)}, {}, "needs a routing"),
        (None, {"down_bias": zeros(5, 63)}, {}, "down_bias"),
        (None, {"down_bias": zeros(5, 64, dtype=torch.float64)}, {}, "found f64"),
        (None, {"expert_map": zeros(8)}, {}, "to hold i32 or i64"),
        (None, {"down": zeros(5, 64, 32, dtype=torch.float8_e4m3fn)}, {}, "without a format"),
        (None, {}, {"activation": "swiglu"}, "swiglu"),
        (None, {}, {"activation": torch.nn.SiLU()}, "to take the gate and the up projection"),
        (None, {}, {"activation": lambda gate, up: gate.sin()}, "uses sin"),
        (None, {}, {"routing": Routing(), "top_k": 6}, "from 1 to 5, found 6"),
        (None, {}, {"routing": Routing(groups=(2, 1))}, "number of groups"),
        (None, {}, {"routing": Routing(scoring="tanh")}, "found 'tanh'"),
        (None, {}, {"quantize": "fp8"}, "have them packed"),
        (None, {}, {"quantize": "fp4", "packed": True}, "one of fp8, int8"),
        (None, {}, {"ids_dtype": torch.int16}, "int32 or int64"),
        (None, {}, {"scale": float("nan")}, "scale"),
        (GPTQ, {}, {}, "4 bits cannot be read in place"),
        (GPTQ, {}, {"packed": True, "quantize": "fp8"}, "quantised again"),
        (GPTQ, {"down_scales": zeros(5, 64, 2)}, {"packed": True}, "1 blocks of columns"),
        (GPTQ, {"down_zeros": zeros(5, 7, 1, dtype=torch.int32)}, {"packed": True}, r"\[5, 8, 1\]"),
        (NVFP4, {"down_global_scales": None}, {"packed": True}, "'down_global_scales' beside"),
        (NVFP4, {"down_global_scales": zeros(5, 2)}, {"packed": True}, r"\[5, 1\] of f32"),
        (NVFP4, {"down_scales": zeros(5, 64, 2, dtype=torch.uint8)}, {}, "float8_e4m3fn beside"),
        (NVFP4, {}, {"format": replace(NVFP4.format, inputs="e4m3")}, "without quantised inputs"),
        (W8A16, {}, {}, "words of i32.* cannot be read in place"),
        (W8A16, {"down": zeros(5, 64, 32, dtype=torch.uint8)}, {}, "int8 or int32 for the codec"),
        (W8A16, {"down_zeros": zeros(5, 64, 1, dtype=torch.uint8)}, {}, "int32, found uint8"),
        (BLOCK_FP8, {"down_scales": None}, {}, "has no tensor 'down_scales'"),
        (BLOCK_FP8, {"down_scales": zeros(5, 3, 1)}, {}, "1 blocks of rows, found 3"),
        (BLOCK_FP8, {"down_input_scales": zeros(5)}, {}, "without their group"),
        (BLOCK_FP8, {"down": zeros(5, 64, 32, dtype=torch.float8_e5m2)}, {}, "no kernel reads"),
        (BLOCK_FP8, {}, {"format": Format(codec="e4m3", input_group=32)}, "only with 'inputs'"),
        (BLOCK_FP8, {}, {"format": replace(BLOCK_FP8.format, inputs="int8")}, "only for integers"),
    ],
)
def test_query_gives_the_constructors_refusal(scheme, tensors, config, message):
    case = Case(SIZES, scheme=scheme)
    tensors = {name: t for name, t in (case.tensors | tensors).items() if t is not None}
    config = replace(case.config, **config)
    obstacle = Experts.find_obstacle(tensors, config, device="cpu")
    assert re.search(message, obstacle)
    with pytest.raises((MoeError, TypeError, ValueError), match=re.escape(obstacle)):
        Experts(tensors, config, device="cpu")


def test_query_compiles_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    case = Case((4, 48, 24))
    assert Experts.find_obstacle(case.tensors, case.config) is None
    assert not list(tmp_path.iterdir())
    Experts(case.tensors, case.config, options=OPTIONS)
    assert list(tmp_path.iterdir())
