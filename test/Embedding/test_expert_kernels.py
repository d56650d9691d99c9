"""Experts whose weights the caller owns give torch's results, on every target."""

import functools
import shutil

import pytest
import torch

from expert_cases import (
    BLOCK_FP8,
    BYTE_SCHEMES,
    NVFP4,
    PACKED_SCHEMES,
    Case,
    Scheme,
    get_bits,
    padded,
    transposed,
)
from expert_targets import CAPABILITIES, describe_request, run_in_torch, run_module
from moe_mlir import ClampedSwiglu, Format, Layer, Options, Routing
from moe_mlir._compiler import send_request

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
#: Any GPU from Ampere on runs the code of sm_80, as long as its blocks fit.
MMA = pytest.param("mma", marks=pytest.mark.gpu)
on_all_targets = pytest.mark.parametrize(
    "run", ["cpu", "simulated", "simulated-sm_80", "simulated-plain", CUDA], indirect=True
)
pytestmark = pytest.mark.filterwarnings("ignore:the plain lowering", "ignore:the activations keep")
#: Of 8 bits and fewer. The width is no multiple of a block of scales.
QUANTISED_SIZES = 3, 256, 192
WEIGHTS_ONLY = Scheme(Format(codec="e4m3", block=(1, 32)))


@pytest.fixture
def without_ptxas(monkeypatch, tmp_path):
    (tmp_path / "ptxas").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


@pytest.fixture(params=["cpu", "simulated", CUDA])
def run(request, build_dir, tmp_path, monkeypatch):
    if request.param == "hopper":
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        return functools.partial(run_module, 90, tmp_path)
    if request.param == "mma":
        if torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("needs a GPU from Ampere on")
        return functools.partial(run_module, 80, tmp_path)
    if request.param not in CAPABILITIES:
        return functools.partial(run_in_torch, request.param)
    # The simulator reads only PTX.
    request.getfixturevalue("without_ptxas")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_dir / "simulator"))
    monkeypatch.setenv("MOE_SIMULATOR_CAPABILITY", str(CAPABILITIES[request.param]))
    return functools.partial(run_module, CAPABILITIES[request.param], tmp_path)


def check(run, case, counts=(1, 4), limit=None):
    batches = [case.draw_inputs(tokens) for tokens in counts]
    results = run(case, batches)
    for inputs, output in zip(batches, results.outputs, strict=True):
        case.check(output, inputs, limit)
    if case.config.packed and not case.config.quantize:
        assert {"gate_up", "down"} <= results.unpacked.keys()
        for name, tensor in results.unpacked.items():
            assert torch.equal(get_bits(tensor), get_bits(case.tensors[name])), name
    return results


@on_all_targets
@pytest.mark.parametrize("packed", [False, True], ids=["in-place", "packed"])
@pytest.mark.parametrize("interleaved", [False, True], ids=["apart", "interleaved"])
@pytest.mark.parametrize("arrange", [None, transposed], ids=["plain", "transposed"])
def test_floats_in_each_arrangement(run, arrange, interleaved, packed):
    case = Case(arrange=arrange, interleaved=interleaved, packed=packed, has_biases=True)
    check(run, case)


@pytest.mark.quick
def test_gpt_oss_as_transformers_holds_it(run):
    activation = ClampedSwiglu(1.0, alpha=1.702, beta=1.0)
    case = Case(arrange=transposed, interleaved=True, has_biases=True, activation=activation)
    check(run, case, (2,))


@pytest.mark.parametrize("packed", [False, True], ids=["in-place", "packed"])
@pytest.mark.parametrize(
    ("sizes", "dtype", "arrange"),
    [
        ((3, 72, 40), torch.float16, None),
        ((3, 72, 40), torch.float16, transposed),
        ((1, 37, 19), torch.float32, None),
        ((2, 37, 19), torch.bfloat16, transposed),
        ((2, 1, 1), torch.float32, None),
        ((3, 72, 40), torch.bfloat16, padded),
        ((3, 72, 40), torch.bfloat16, lambda tensor: padded(tensor, columns=3)),
        ((3, 72, 40), torch.bfloat16, lambda tensor: padded(tensor.mT).mT),
        ((3, 72, 40), torch.bfloat16, lambda t: t.transpose(0, 1).contiguous().transpose(0, 1)),
        ((3, 72, 40), torch.bfloat16, lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2]),
    ],
)
def test_any_sizes_and_strides(run, sizes, dtype, arrange, packed):
    check(run, Case(sizes, dtype, arrange=arrange, packed=packed), (1, 2))


on_hopper = pytest.mark.parametrize(
    "run", ["simulated", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True
)


@on_hopper
@pytest.mark.parametrize("interleaved", [False, True], ids=["apart", "interleaved"])
@pytest.mark.parametrize("compact", [False, True], ids=["roomy", "compact"])
def test_compression_changes_no_bit_of_the_output(run, interleaved, compact):
    settings = {"interleaved": interleaved, "packed": True, "compact": compact}
    case = Case((3, 200, 88), arrange=transposed, **settings)
    # Some groups of every expert escape, and all of the last.
    for name in "gate_up", "down":
        case.tensors[name][:, ::23] *= 1e-20
        case.tensors[name][-1] *= 0.25 ** torch.randint(30, case.tensors[name].shape[1:])
    batches = [case.draw_inputs(tokens) for tokens in (1, 9)]
    compressed, plain = (run(case, batches, compression=rule) for rule in ("always", "never"))
    ratio = compressed.packed.numel() / plain.packed.numel()
    assert ratio == pytest.approx(0.766 if compact else 1.016, abs=1e-3)
    for own, other in zip(compressed.outputs, plain.outputs, strict=True):
        assert torch.equal(get_bits(own), get_bits(other))
        assert own.any()


@on_hopper
@pytest.mark.parametrize("compact", [False, True], ids=["roomy", "compact"])
def test_compressed_weights_unpack_to_every_bit_pattern(run, compact):
    """In order they fit the tables, and shuffled they escape."""
    case = Case((2, 128, 256), packed=True, compact=compact)
    patterns = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    case.tensors["gate_up"][0] = patterns.view(512, 128)
    case.tensors["gate_up"][1] = patterns[torch.randperm(1 << 16)].view(512, 128)
    results = run(case, [case.draw_inputs(1)], compression="always")
    for name in "gate_up", "down":
        assert torch.equal(get_bits(results.unpacked[name]), get_bits(case.tensors[name]))


@pytest.mark.parametrize("packed", [False, True], ids=["in-place", "packed"])
@pytest.mark.parametrize("arrange", [None, transposed], ids=["plain", "transposed"])
def test_experts_of_f32_take_tokens_of_bf16(run, arrange, packed):
    check(run, widen(Case((3, 200, 88), arrange=arrange, packed=packed)))


@pytest.mark.parametrize("arrange", [None, transposed])
def test_experts_without_a_gate(run, arrange):
    check(run, Case(is_gated=False, activation="relu2", arrange=arrange, has_biases=True), (2,))


@pytest.mark.parametrize("packed", [False, True], ids=["in-place", "packed"])
@pytest.mark.parametrize("name", BYTE_SCHEMES)
def test_weights_of_8_bits(run, name, packed):
    check(run, Case(QUANTISED_SIZES, scheme=BYTE_SCHEMES[name], packed=packed))


def test_bytes_in_place_meet_rows_of_16_bits(run):
    """On Hopper that takes the Sm80 back end."""
    check(run, Case(QUANTISED_SIZES, scheme=WEIGHTS_ONLY))


@pytest.mark.parametrize("name", PACKED_SCHEMES)
@pytest.mark.parametrize("interleaved", [False, True], ids=["apart", "interleaved"])
def test_weights_that_need_packing(run, name, interleaved):
    scheme = PACKED_SCHEMES[name]
    check(run, Case(QUANTISED_SIZES, scheme=scheme, packed=True, interleaved=interleaved), (2,))


@pytest.mark.parametrize("run", ["cpu", "simulated-sm_80", CUDA], indirect=True)
def test_nvfp4_has_a_global_scale_for_each_interleaved_projection(run):
    case = Case(QUANTISED_SIZES, scheme=NVFP4, packed=True, interleaved=True)
    factors = torch.tensor([0.5, 3.0])
    case.tensors["gate_up_global_scales"] = case.tensors["gate_up_global_scales"][:, None] * factors
    case.weights["gate_up"] *= factors.repeat(QUANTISED_SIZES[2])[:, None]
    assert "gate_up_global_scales" in check(run, case, (2,)).unpacked


def test_a_group_of_zeros_may_have_any_exponent(run):
    case = Case(QUANTISED_SIZES, scheme=PACKED_SCHEMES["mxfp4-fp8"], packed=True)
    for name in "gate_up", "down":
        case.tensors[name][..., 16:32] &= 0x88
        case.tensors[f"{name}_scales"][..., 1] = 160
        case.weights[name][..., 32:64] = 0
    check(run, case, (2,))


@pytest.mark.parametrize("run", ["cpu", "simulated-plain", CUDA], indirect=True)
@pytest.mark.parametrize("name", [*BYTE_SCHEMES, *PACKED_SCHEMES])
def test_quantised_weights_are_decoded_exactly(run, name):
    """With tokens of f32 nothing is rounded."""
    scheme = (BYTE_SCHEMES | PACKED_SCHEMES)[name]
    packed = name in PACKED_SCHEMES
    check(run, Case(QUANTISED_SIZES, torch.float32, scheme=scheme, packed=packed), (2,))


@pytest.mark.parametrize(("interleaved", "packed"), [(True, False), (True, True), (False, True)])
def test_blocks_of_scales_that_span_both_projections(run, interleaved, packed):
    scheme = type(BLOCK_FP8)(BLOCK_FP8.format, spans_parts=True)
    check(run, Case(QUANTISED_SIZES, scheme=scheme, interleaved=interleaved, packed=packed), (2,))


@pytest.mark.parametrize(
    ("name", "limit"), [("fp8", 0.1), ("int8", 2.5e-2), ("w4a16", 0.25), ("w4a8", 0.25)]
)
def test_floats_are_quantised_as_they_are_packed(run, name, limit):
    """The limits are those of rounding normal weights. `test_experts.py` has the exact bits."""
    case = Case(QUANTISED_SIZES, arrange=transposed, packed=True, quantize=name)
    check(run, case, (4,), limit)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_bit_pattern_comes_back(run, dtype):
    case = Case((2, 256, 128), dtype, packed=True)
    for tensor in case.tensors.values():
        halves = tensor.view(torch.int16)
        halves.copy_(torch.randperm(halves.numel()).to(torch.int16).view(halves.shape))
    for name, tensor in run(case, [case.draw_inputs(1)]).unpacked.items():
        assert torch.equal(get_bits(tensor), get_bits(case.tensors.pop(name)))
    assert not case.tensors


@pytest.mark.parametrize(
    "config",
    [
        {"weight_on_input": True},
        {"scale": 2.5},
        {"combine": False, "scale": 0.5},
        {"combine": False, "weight_on_input": True, "routing_dtype": torch.float16},
        {"ids_dtype": torch.int64, "routing_dtype": torch.bfloat16},
        {"top_k": 7},
        {"activation": lambda gate, up: torch.tanh(gate) * (up - 2)},
    ],
    ids=lambda config: "-".join(config),
)
def test_formulas(run, config):
    check(run, Case((5, 72, 40), has_biases=True, **config))


@pytest.mark.parametrize("has_map", [False, True])
def test_ids_beyond_32_bits_are_no_experts(run, has_map):
    case = Case((5, 72, 40), ids_dtype=torch.int64, top_k=4)
    if has_map:
        case.tensors["expert_map"] = torch.tensor([3, -1, 0, 4, -1, 1, 2, 2**32 + 1])
    x, ids, weights = case.draw_inputs(2)
    ids[:] = torch.tensor([[2**32, 2, 7, 2**63 - 1], [1 - 2**32, 2**31, 3, -(2**63)]])
    case.check(run(case, [(x, ids, weights)]).outputs[0], (x, ids, weights))


@pytest.mark.parametrize("source", ["logits", "bf16-logits", "router", "f32-router"])
@pytest.mark.parametrize(
    "routing",
    [
        Routing(normalize=False),
        Routing(scoring="sigmoid", scale=2.5, groups=(4, 2)),
        Routing(scoring="sqrtsoftplus", groups=(4, 2), group_score="max"),
    ],
    ids=lambda routing: routing.scoring,
)
def test_routing_over_all_ranks_experts(run, routing, source):
    dtype = torch.bfloat16 if source == "bf16-logits" else None
    case = Case((8, 72, 40), routing=routing, top_k=5, routing_dtype=dtype)
    case.tensors["expert_map"] = (torch.randperm(16, dtype=torch.int32) - 8).clamp(min=-1)
    if routing.groups:
        case.tensors["correction"] = torch.randn(16) / 10
    if source.endswith("router"):
        router = torch.randn(16, 72) / 8
        case.tensors["router"] = router if source == "f32-router" else router.bfloat16()
        case.tensors["router_bias"] = torch.randn(16).bfloat16()
    check(run, case)


SCHEDULES = {
    "narrow": "tile_rows=8 tile_columns=128 tile_k=256 stages=2 prefetch=1 evict_first=1",
    "shared": "tile_rows=64 tile_columns=128 consumers=2 ping_pong=0 tile_k=128 k_splits=2",
    "ping-pong": "tile_rows=64 tile_columns=128 ping_pong=1 dynamic_scheduler=1",
    "cluster": "tile_rows=128 tile_columns=256 cluster_size=2 tile_k=128 stages=2",
}
#: The width is no multiple of a tile's, and K none of a stage's.
SCHEDULED = {
    "plain": lambda: Case((2, 320, 168)),
    "interleaved": lambda: Case((2, 320, 168), interleaved=True),
    "transposed": lambda: Case((2, 320, 168), arrange=transposed),
    "pairs": lambda: Case((2, 320, 168), arrange=transposed, interleaved=True),
    "fp8": lambda: Case((2, 320, 144), scheme=BLOCK_FP8),
    "packed-fp8": lambda: Case((2, 320, 144), scheme=BLOCK_FP8, packed=True),
    "packed-zeros": lambda: Case((2, 320, 160), scheme=PACKED_SCHEMES["awq"], packed=True),
}


@pytest.mark.parametrize(
    "run", ["simulated", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", SCHEDULED)
def test_each_way_of_sharing_a_tile(run, name, schedule):
    tokens = 12 if schedule == "narrow" else 110
    check(functools.partial(run, schedule=SCHEDULES[schedule]), SCHEDULED[name](), (tokens,))


MMA_SCHEDULES = {
    "narrow": "tile_rows=8 tile_columns=128 tile_k=128 stages=2 warps=4 occupancy=1",
    "wide": "tile_rows=32 tile_columns=256 stages=2 warps=8 warps_m=1 k_splits=2",
}
ON_MMA = SCHEDULED | {
    "f32": lambda: widen(Case((2, 320, 168))),
    "static-fp8": lambda: Case((2, 320, 144), scheme=BYTE_SCHEMES["fp8-tensor"]),
    "packed-static-fp8": lambda: Case(
        (2, 320, 144), scheme=BYTE_SCHEMES["fp8-tensor"], packed=True
    ),
    "fp8-groups": lambda: Case((2, 320, 160), scheme=WEIGHTS_ONLY, interleaved=True),
    "int8": lambda: Case((2, 320, 144), scheme=BYTE_SCHEMES["int8"]),
}


def widen(case):
    case.tensors = {name: tensor.float() for name, tensor in case.tensors.items()}
    return case


@pytest.mark.parametrize(
    ("run", "schedule"),
    [
        ("simulated-sm_80", "narrow"),
        ("simulated-sm_120", "wide"),
        *(pytest.param("mma", name, marks=MMA.marks) for name in MMA_SCHEDULES),
    ],
    indirect=["run"],
)
@pytest.mark.parametrize("name", ON_MMA)
def test_each_way_of_copying_without_tma(run, name, schedule):
    # Weights of f32 leave room for half the columns.
    forced = MMA_SCHEDULES[schedule]
    if name == "f32":
        forced = forced.replace("tile_columns=128", "tile_columns=64").replace("=256", "=128")
    tokens = 12 if schedule == "narrow" else 40
    check(functools.partial(run, schedule=forced), ON_MMA[name](), (tokens,))


def check_each_number_of_rows(case):
    """The one expert gets every token. Up to 4 of them take a GEMV kernel."""
    batches = [case.draw_inputs(tokens) for tokens in (1, 2, 3, 4, 9)]
    for _, ids, _ in batches:
        ids.zero_()
    for inputs, output in zip(batches, run_in_torch("cpu", case, batches).outputs, strict=True):
        case.check(output, inputs)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {"interleaved": True}),
        (torch.float32, {"arrange": padded}),
        (torch.float32, {"is_gated": False, "activation": "relu2"}),
        (torch.float32, {"arrange": transposed}),
        (torch.bfloat16, {"arrange": transposed, "interleaved": True}),
        (torch.float16, {"arrange": transposed, "is_gated": False, "activation": "relu2"}),
        (torch.float32, {"scheme": BLOCK_FP8}),
        (torch.float32, {"scheme": BYTE_SCHEMES["int8"], "interleaved": True}),
        (torch.bfloat16, {"scheme": BYTE_SCHEMES["int8"]}),
    ],
)
def test_cpu_reads_in_place_for_each_number_of_rows(dtype, settings):
    """The hidden size is more than a GEMV kernel takes at once, and no whole number of tiles."""
    check_each_number_of_rows(Case((1, 8224, 96), dtype, top_k=1, **settings))


@pytest.mark.parametrize("packed", [False, True], ids=["in-place", "packed"])
@pytest.mark.parametrize(("codec", "dtype"), [("e4m3", torch.float8_e4m3fn), ("int8", torch.int8)])
def test_cpu_decodes_every_byte(codec, dtype, packed):
    """Expert e has the byte e at one place, and gives its value."""
    scheme = Scheme(Format(codec=codec))
    case = Case(
        (256, 32, 32),
        torch.float32,
        scheme=scheme,
        packed=packed,
        top_k=1,
        is_gated=False,
        activation=lambda x: x + 0,
    )
    every = torch.arange(256)
    for name in "gate_up", "down":
        case.tensors[name].view(torch.uint8).zero_()
        case.tensors[f"{name}_scales"].fill_(1)
    case.tensors["gate_up"].view(torch.uint8)[every, 0, every % 32] = every.byte()
    case.tensors["down"][:, 0, 0] = torch.ones(256).to(dtype)
    # With 8 rows for each expert, panels take over from the GEMV kernels.
    ids = [every.repeat(copies).int()[:, None] for copies in (1, 8)]
    batches = [(torch.ones(len(own), 32), own, torch.ones(len(own), 1)) for own in ids]
    for own, output in zip(ids, run_in_torch("cpu", case, batches).outputs, strict=True):
        expected = own[:, 0].byte().view(dtype).float()
        torch.testing.assert_close(output[:, 0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arrange", [None, transposed])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_cpu_gives_the_bits_of_loaded_weights(dtype, arrange):
    case = Case((3, 1100, 300), dtype, arrange=arrange)
    inputs = case.draw_inputs(40)
    layer = Layer.from_experts(**case.tensors, top_k=2, options=Options(chunk_tokens=40))
    assert torch.equal(run_in_torch("cpu", case, [inputs]).outputs[0], layer(*inputs))


@pytest.mark.parametrize(
    ("case", "plain"),
    [
        (lambda: Case(), ()),
        (lambda: Case(arrange=transposed), ()),
        (lambda: Case(arrange=transposed, interleaved=True), ()),
        (lambda: Case(arrange=padded, interleaved=True), ()),
        (lambda: Case(QUANTISED_SIZES, scheme=BLOCK_FP8), ()),
        (lambda: Case(QUANTISED_SIZES, scheme=PACKED_SCHEMES["awq"], packed=True), ()),
        (lambda: Case(QUANTISED_SIZES, scheme=BYTE_SCHEMES["fp8-groups"], packed=True), ()),
        (lambda: Case(QUANTISED_SIZES, scheme=BYTE_SCHEMES["fp8-groups"]), ("gate_up", "down")),
        (lambda: Case(QUANTISED_SIZES, scheme=WEIGHTS_ONLY), ()),
        (lambda: Case(QUANTISED_SIZES, scheme=NVFP4, packed=True), ()),
        (lambda: Case(QUANTISED_SIZES, scheme=PACKED_SCHEMES["w8a16"], packed=True), ()),
        (lambda: Case(QUANTISED_SIZES, scheme=BYTE_SCHEMES["mxfp8"]), ()),
        (lambda: Case(arrange=lambda tensor: padded(tensor, 3)), ("gate_up", "down")),
        (lambda: Case((2, 64, 36), packed=True), ("down",)),
    ],
)
def test_query_names_the_gemms_without_tensor_cores(case, plain, tmp_path):
    for capability in 80, 90:
        assert (
            send_request(describe_request(case(), capability), str(tmp_path)).plain_gemms == plain
        )
