"""The glue in Triton's interpreter, and the optional peers around stand-ins for their GEMMs."""

import os
import sys
from unittest.mock import MagicMock

import pytest

# Triton reads this when it is imported.
os.environ["TRITON_INTERPRET"] = "1"
torch = pytest.importorskip("torch")
interpreter = pytest.importorskip("triton.runtime.interpreter")

import stand_ins  # noqa: E402
from bench import fetch, peers, reference, tuning  # noqa: E402
from bench.formats import BF16, FORMATS, FP8, MXFP4, MXFP4_FP8, W4A16  # noqa: E402
from bench.peers import flashinfer_source, glue  # noqa: E402
from bench.suites import PEERS, Job, Shape  # noqa: E402
from bench.workload import Batch, Workload  # noqa: E402

#: Three tokens with two choices each. Expert 1 has no row.
BATCH = Batch(None, torch.empty(3, 4), torch.tensor([[2, 0], [3, 2], [2, 0]]), None)


@pytest.fixture(autouse=True)
def round_as_a_gpu_does(monkeypatch):
    """The interpreter's own narrowing truncates, or loses a carry into the exponent."""
    convert = interpreter._convert_float
    types = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}

    def narrow(values, source, target, rounding):
        if source.name != "fp32":
            return convert(values, source, target, rounding)
        dtype, bits = types[target.name]
        return torch.tensor(values).to(dtype).view(bits).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", narrow)
    torch.manual_seed(0)


def swiglu(rows):
    gate, up = rows.float().chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * up


def test_blocks_are_padded_and_leave_out_idle_experts():
    by = glue.sort_into_blocks(BATCH, 2)
    assert {name: tensor.tolist() for name, tensor in vars(by).items()} == {
        "places": [2, 0, 6, 3, 4, 1],
        "slots": [1, 5, 0, 3, 4, 6, 2, 6],
        "experts": [0, 0, 2, 2, 2, -1, 3, -1],
        "counts": [2, 0, 3, 1],
        "starts": [0, 2, 2, 6, 8],
        "block_experts": [0, 2, 2, 3],
        "block_ends": [2, 4, 5, 7],
    }


def test_every_expert_gets_a_slab():
    by = glue.sort_into_slabs(BATCH, 4)
    assert (by.places.tolist(), by.size) == ([8, 0, 12, 9, 10, 1], 16)


def test_scatter_and_sum():
    tokens, weights = torch.randn(3, 360).bfloat16(), torch.rand(3, 2)
    by = glue.sort_into_blocks(BATCH, 4)
    rows = glue.scatter(tokens, by)
    assert torch.equal(rows[by.places], tokens.repeat_interleave(2, dim=0))
    rows = torch.randn_like(rows)
    expected = (rows[by.places].view(3, 2, -1) * weights[..., None]).sum(1)
    torch.testing.assert_close(glue.sum_rows(rows, 2, by.places, weights), expected.bfloat16())


@pytest.mark.parametrize("places", [None, torch.tensor([7, 0, 4], dtype=torch.int32)])
def test_activate(places):
    rows, wanted = torch.randn(8, 720).bfloat16(), slice(None) if places is None else places
    torch.testing.assert_close(glue.activate(rows, places)[wanted], swiglu(rows)[wanted].bfloat16())


@pytest.mark.parametrize("activates", [False, True])
@pytest.mark.parametrize(("sorts", "slab"), [(False, None), (True, None), (True, 4), (True, 16)])
def test_quantise(activates, sorts, slab):
    by = glue.sort_into_slabs(BATCH, 4) if sorts else None
    rows = torch.randn((16, 768) if activates else (3, 384))
    rows = (rows * torch.rand(len(rows), 1)).bfloat16()
    values, scales = glue.quantise(rows, 128, activates, by, slab)
    if slab:
        assert (scales.shape, scales.stride()) == ((16 // slab, slab, 3), (3 * slab, 1, slab))
    values, scales = values.float(), scales.reshape(-1, 3)
    exact = swiglu(rows) if activates else rows.float()
    if by:
        values, scales = values[by.places], scales[by.places]
        exact = exact[by.places] if activates else exact.repeat_interleave(2, dim=0)
    exact = exact.view(-1, 3, 128)
    torch.testing.assert_close(scales, exact.abs().amax(2) / 448)
    # Half a step of E4M3, among its normal and its subnormal values.
    bounds = {"rtol": 1 / 16, "atol": 2**-10}
    torch.testing.assert_close(values.view_as(exact), exact / scales[..., None], **bounds)


@pytest.fixture
def packages(monkeypatch):
    for name, module in {"deep_gemm": stand_ins.DeepGemm(), **stand_ins.HUMMING_MODULES}.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(sys, "path", [*sys.path, str(fetch.VLLM.folder)])
    monkeypatch.setattr(flashinfer_source, "load", stand_ins.FlashInfer)
    for name in ("Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())


def test_every_peer_is_registered_and_has_a_format(packages):
    assert all(callable(peers.load(name)) for name in PEERS["cuda"])
    named = {name for format in FORMATS.values() for name in format.peers}
    assert named == {*PEERS["cuda"], *PEERS["cpu"]}


@pytest.mark.parametrize(
    ("name", "format", "width", "counts"),
    [
        ("grouped_mm", BF16, 128, (1, 1)),
        ("deep_gemm", BF16, 192, (2, 3)),
        ("deep_gemm", FP8, 256, (2, 3)),
        ("humming", FP8, 256, (1, 2)),
        ("humming", MXFP4, 192, (2, 4)),
        ("humming", MXFP4_FP8, 192, (2, 4)),
        ("humming", W4A16, 192, (2, 4)),
        ("flashinfer", BF16, 192, (4, 16)),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_every_variant_computes_the_layer(packages, name, format, width, counts):
    """`counts` has the number of variants for few rows, and for many."""
    workload = Workload(Job(Shape("tiny", 256, width, 4, 3), "uniform", (1, 44), "cpu", format))
    peer = peers.load(name)(workload)
    for tokens, count in zip(workload.job.tokens, counts, strict=True):
        batches = [workload.cut_batch(tokens, 0), workload.route(workload.pool[-tokens:].flip(0))]
        [variants] = peer.make_stages(batches).values()
        assert len(variants) == count
        for variant, step in variants.items():
            output = step(1, batches[1].tokens)
            error = reference.find_error(workload, batches[1], output, torch.arange(tokens))
            assert error is not None, variant
            assert error < format.error_limit, variant


def test_a_variant_that_fails_on_a_later_forward_is_left_out():
    def fail_later(forward, rows):
        return [rows][forward]

    variants = {"late": fail_later, "sound": lambda _, rows: rows}
    best, times = tuning._tune_stage("cpu", variants, [torch.ones(1)] * 2)
    assert (best, times) == ("sound", {"late": "IndexError: list index out of range"})
