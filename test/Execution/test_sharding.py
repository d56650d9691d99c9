"""A layer on several ranks gives what it gives on one."""

import itertools

import numpy as np
import pytest

from harness import (
    EXAMPLE,
    FIXTURES,
    LIMITS,
    Case,
    Shape,
    assert_close,
    layer_types,
    softmax,
    top_mask,
    write_layer,
)
from sharded import (
    DISPATCHERS,
    EXCHANGES,
    Checkpoint,
    assert_plan,
    case,
    listed,
    plan,
    state_layer,
    write_input,
)

SHAPE = Shape(hidden=32, width=64, experts=16, top_k=2)
LIMIT = LIMITS["f32"]
# Runs with these options share a compiled layer, whatever their token counts.
CHUNKED = ["--dtype", "f32", "--chunk-tokens", 16, "--max-tokens", 200]


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path / "model", SHAPE)


def assert_matches(run, model, tokens, *options):
    """Compares with numpy. `--check` adds poisoned buffers, a second run and each rank's bits."""
    assert_close(
        run.apply(tokens, model.folder, "--check", *options), model.expected(tokens), LIMIT
    )


@pytest.fixture(scope="module")
def outputs_of_one_rank():
    return {}


@pytest.fixture
def alone(cpu, model, outputs_of_one_rank):
    """What one rank gives. `model` is the same in every test, so each batch runs once."""

    def alone(tokens):
        key = tokens.tobytes()
        if key not in outputs_of_one_rank:
            output = cpu.apply(tokens, model.folder, *CHUNKED)
            assert_close(output, model.expected(tokens), LIMIT)
            outputs_of_one_rank[key] = output
        return outputs_of_one_rank[key]

    return alone


@pytest.fixture(scope="module")
def batches_for_ranks():
    return {}


MESHES = [(2, 1), (1, 2), (3, 1), (1, 3), (2, 2), (8, 1), (1, 8), (2, 4)]


@pytest.mark.parametrize("dispatcher", [*DISPATCHERS, "auto"])
@pytest.mark.parametrize(("tp", "ep"), MESHES)
def test_matrix(cpu, model, alone, batches_for_ranks, tp, ep, dispatcher):
    ranks = tp * ep
    options = [model.folder, "--check", *CHUNKED, *plan(tp, ep, dispatcher)]
    if ranks not in batches_for_ranks:
        # An even share of the crowded tokens fills a chunk exactly.
        batches_for_ranks[ranks] = model.tokens(45), model.crowded_tokens(16 * ranks)
    spread, crowded = batches_for_ranks[ranks]
    batches = [(spread, None), (crowded, None), (spread[:1], None)]
    if dispatcher != "local":
        batches += [
            (spread, [0] * (ranks - 1) + [45]),
            (crowded[:19], [17, 0, 2, 0, 0, 0, 0, 0][:ranks] if ranks > 2 else [19, 0]),
        ]
        options += ["--token-layout", "split"]
    for tokens, shares in batches:
        uneven = ["--rank-tokens", listed(shares)] if shares else []
        assert_close(cpu.apply(tokens, *options, *uneven), alone(tokens), LIMIT)
    assert_plan(cpu.report(*options, "--tokens", 0), tp, ep, dispatcher)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tp", "ep", "dispatcher"),
    [
        (1, 3, "all-gather"),
        (2, 2, "all-to-all"),
        (2, 4, "low-latency"),
        (2, 1, "low-latency-nccl"),
        (1, 4, "auto"),
    ],
)
def test_replicated_tokens_are_split_and_gathered_back(cpu, model, tp, ep, dispatcher):
    options = [*CHUNKED, *plan(tp, ep, dispatcher), "--token-layout", "replicated"]
    for tokens in (model.tokens(1), model.tokens(45), model.crowded_tokens(16)):
        assert_matches(cpu, model, tokens, *options)
    report = cpu.report(model.folder, *options, "--tokens", 0)
    assert report["sharding"]["token_layout"] == "replicated"
    assert_plan(report, tp, ep, dispatcher)


@pytest.mark.parametrize(
    ("shape", "tp", "ep", "dispatcher"),
    [
        (Shape(32, 8, 128, 8), 1, 6, "all-to-all"),
        (Shape(32, 8, 128, 8), 1, 6, "local"),
        (Shape(33, 37, 4, 2), 3, 1, "local"),
        (Shape(33, 5, 4, 2), 3, 1, "low-latency"),
        (Shape(32, 8, 5, 2), 1, 2, "all-gather"),
        (Shape(32, 8, 3, 2), 1, 8, "low-latency"),
        (Shape(32, 8, 3, 2), 1, 4, "local"),
    ],
    ids=str,
)
def test_sizes_need_not_divide(cpu, tmp_path, shape, tp, ep, dispatcher):
    model = Checkpoint(tmp_path / "model", shape)
    tokens = model.tokens(190)
    assert model.route(tokens).any(axis=0).all()
    assert_matches(cpu, model, tokens, *CHUNKED, *plan(tp, ep, dispatcher))


@pytest.mark.parametrize("dispatcher", ["all-to-all", "low-latency"])
def test_every_token_on_a_single_expert(cpu, tmp_path, dispatcher):
    model = Checkpoint(tmp_path / "model", Shape(32, 8, 4, 1))
    assert_matches(cpu, model, model.crowded_tokens(65), *CHUNKED, *plan(1, 4, dispatcher))


@pytest.mark.parametrize(
    ("tp", "ep", "dispatcher"),
    [(3, 1, "local"), (2, 2, "local"), (2, 2, "all-to-all"), (1, 3, "low-latency")],
)
@pytest.mark.parametrize("options", [[], ["--separate-shared"]], ids=["default", "separate"])
def test_shared_expert_is_added_once(cpu, model, tp, ep, dispatcher, options):
    for expert in model.experts:
        expert["down"][:] = 0
    model.write()
    assert_matches(cpu, model, model.tokens(20), *CHUNKED, *plan(tp, ep, dispatcher), *options)


def test_checkpoint_of_transformers(cpu):
    """Grouped routing with a correction bias, on the plan that the compiler chooses."""
    fixture = Case(FIXTURES / "deepseek_v3")
    assert_close(cpu.output(*fixture.args, "--dtype", "f32", "--ranks", 6), fixture.expected, LIMIT)


@pytest.mark.parametrize("dispatcher", EXCHANGES)
def test_ranks_with_fewer_chunks_run_empty_rounds(cpu, model, dispatcher):
    options = ["--dtype", "f32", "--chunk-tokens", 4, "--max-tokens", 16, *plan(1, 2, dispatcher)]
    for shares in ([9, 1], [1, 9], [4, 5], [1, 0], [0, 1]):
        tokens = model.tokens(sum(shares))
        assert_matches(cpu, model, tokens, *options, "--rank-tokens", listed(shares))
    empty = cpu.output(model.folder, *options, "--rank-tokens", "0,0", "--check")
    assert empty.shape == (0, SHAPE.hidden)


def test_auto_follows_the_largest_count(cpu, tmp_path):
    """Ranks on either side of the threshold must take the same dispatcher."""
    config = SHAPE.write_config(tmp_path)
    options = ["--ranks", 2, "--parallel", "ep", "--max-tokens", 1024, "--token-layout", "split"]

    def dispatcher(*shares):
        uneven = ["--rank-tokens", listed(shares)]
        report = cpu.check(config, [sum(shares)], *options, *uneven, dtype="f32")
        return report["runs"][0]["dispatcher"]

    mix = cpu.report(config, *options, "--dtype", "f32", "--explain")["sharding"]["dispatcher"]
    small, _, limit, _, large, *_ = mix.replace(",", "").split()
    limit = int(limit)
    assert small == "low-latency" != large
    assert dispatcher(1, 0) == dispatcher(limit, limit) == small
    assert dispatcher(limit + 1, 0) == dispatcher(1, limit + 1) == large


@pytest.mark.parametrize("dispatcher", ["local", "all-to-all"])
def test_workspace_is_that_of_one_chunk(cpu, tmp_path, dispatcher):
    config = Shape(8, 8, 4, 2).write_config(tmp_path)
    options = [*plan(1, 2, dispatcher), "--chunk-tokens", 512]
    one_chunk = 512 if dispatcher == "local" else 2 * 512
    small, large = (cpu.check(config, [n], *options, dtype="f32") for n in (one_chunk, 131072))
    assert large["workspace_bytes"] == small["workspace_bytes"] > 0
    assert large["window_bytes"] == small["window_bytes"]


def test_reduction_left_to_the_caller(cpu, model):
    """moe-run is that caller, and adds the ranks' parts on the host."""
    options = [*CHUNKED, *plan(2, 2, "local"), "--no-reduce"]
    assert_matches(cpu, model, model.tokens(45), *options)
    assert cpu.report(model.folder, *options)["runs"][0]["traffic"]["bytes"] == 0


@pytest.mark.parametrize(("tp", "ep", "dispatcher"), [(1, 3, "all-to-all"), (2, 2, "auto")])
def test_batch_invariance(cpu, model, tp, ep, dispatcher):
    """Neither the other tokens nor the rank that a token starts on change its bits."""
    options = [model.folder, "--dtype", "f32", "--max-tokens", 1024, "--batch-invariant"]
    options += [*plan(tp, ep, dispatcher), "--token-layout", "split"]
    tokens = model.tokens(600)
    whole = cpu.apply(tokens, *options)
    assert_close(whole, model.expected(tokens), LIMIT)
    for part in (slice(599, 600), slice(7, 40)):
        np.testing.assert_array_equal(cpu.apply(tokens[part], *options), whole[part])
    on_last = ["--rank-tokens", listed([0] * (tp * ep - 1) + [600])]
    np.testing.assert_array_equal(cpu.apply(tokens, *options, *on_last), whole)


def test_importing_checks_the_experts_of_other_ranks(cpu, model):
    options = [model.folder, *CHUNKED, *plan(1, 2, "all-gather"), "--solo", "--bench", "--quick"]
    (model.folder / "expert-15.safetensors").unlink()
    assert "expert-15.safetensors" in cpu.refuse(*options)


def test_a_rank_reads_only_its_own_experts(cpu, model):
    layer = state_layer(cpu, model.folder, "--dtype", "f32")
    options = [*layer, *CHUNKED, *plan(1, 2, "all-gather")]
    for expert in range(8, 16):
        (model.folder / f"expert-{expert}.safetensors").unlink()
    report = cpu.report(*options, "--solo", "--bench", "--quick")
    assert report["runs"][0]["bench"]["median_us"] > 0

    message = cpu.refuse(*options)
    assert "rank 1: " in message
    assert "expert-8.safetensors" in message
    (model.folder / "expert-7.safetensors").unlink()
    assert "expert-7.safetensors" in cpu.refuse(*options, "--solo", "--bench", "--quick")


ROUTE = """
    %logits = moe.linear %x, @router : !tokens -> !logits
    %ids, %w = moe.route softmax %logits top_k 2 : !logits
    %rows, %plan = moe.dispatch %x by %ids : !tokens, !ids -> !rows"""
EXPERTS = """
    %u = moe.expert_gemm %rows, @up, %plan : !rows -> !hidden
    %d = moe.expert_gemm %u, @down, %plan : !hidden -> !rows"""
ADD = "{ %r = arith.addf %a, %b : f32 moe.yield %r }"
ADD_ONE = "{ %one = arith.constant 1.0 : f32 %r = arith.addf %a, %one : f32 moe.yield %r }"
TANH = "{ %r = math.tanh %a : f32 moe.yield %r }"


def combine(result, rows):
    return f"\n{result} = moe.combine {rows}, %w, %plan : !rows, !weights -> !tokens\n"


class Written:
    """Hand-written layers in f32. `rows` holds every expert's result for every token."""

    def __init__(self, run):
        self.run, self.shape = run, Shape(16, 32, 6, 2)
        random = np.random.default_rng(0)
        shapes = {"router": (6, 16), "up": (6, 32, 16), "down": (6, 16, 32)}
        self.weights = {name: random.normal(size=shape) / 4 for name, shape in shapes.items()}
        self.x = random.normal(size=(21, 16))
        self.rows = np.einsum("th,eih,eoi->eto", self.x, self.weights["up"], self.weights["down"])

    def combine(self, rows):
        logits = self.x @ self.weights["router"].T
        return np.einsum("te,eth->th", softmax(logits) * top_mask(logits, 2), rows)

    def write(self, body):
        types = layer_types(self.shape, "f32")
        return write_layer(self.run.folder, body, self.weights, types=types, dtype="f32")

    def assert_gives(self, body, expected, *options):
        assert_close(self.run.apply(self.x, *self.write(body), *options), expected, LIMIT)


@pytest.fixture
def written(cpu):
    return Written(cpu)


@pytest.mark.parametrize(
    "options",
    [plan(2, 2, "local"), [*plan(2, 2, "local"), "--no-reduce"], plan(2, 2, "all-to-all")],
    ids=["local", "no-reduce", "all-to-all"],
)
def test_whole_terms_are_added_once(written, options):
    """A constant after the experts' second GEMM, and a residual."""
    body = f"""{ROUTE}{EXPERTS}
        %biased = moe.map (%a = %d) : !rows -> !rows {ADD_ONE}
        {combine("%routed", "%biased")}
        %y = moe.map (%a = %routed, %b = %x) : !tokens, !tokens -> !tokens {ADD}"""
    written.assert_gives(body, written.combine(written.rows + 1) + written.x, *options)


TANH_OF_THE_SUM = f"""{ROUTE}{EXPERTS}{combine("%routed", "%d")}
    %y = moe.map (%a = %routed) : !tokens -> !tokens {TANH}"""


@pytest.mark.parametrize("dispatcher", ["local", "low-latency"])
def test_non_linear_map_sees_the_whole_sum(written, dispatcher):
    expected = np.tanh(written.combine(written.rows))
    written.assert_gives(TANH_OF_THE_SUM, expected, *plan(2, 2, dispatcher))


def test_no_reduce_needs_a_final_sum(cpu, written):
    message = cpu.refuse(*written.write(TANH_OF_THE_SUM), "--ranks", 2, "--no-reduce")
    assert "does not end in a sum over ranks" in message


def test_non_linear_experts_rule_out_tp(cpu, written):
    body = f"{ROUTE}{EXPERTS}\n%t = moe.map (%a = %d) : !rows -> !rows {TANH}{combine('%y', '%t')}"
    message = cpu.refuse(*written.write(body), "--ranks", 2, "--parallel", "tp")
    assert "TP needs experts that are linear after their second GEMM" in message
    written.assert_gives(body, written.combine(np.tanh(written.rows)), "--ranks", 2)


def test_experts_without_products_rule_out_tp(cpu, written):
    layer = written.write(ROUTE + combine("%y", "%rows"))
    message = cpu.refuse(*layer, "--ranks", 2, "--parallel", "tp")
    assert "TP needs experts that end in two GEMMs" in message


def test_two_combines_rule_out_an_exchange(cpu, written):
    body = f"""{ROUTE}{EXPERTS}{combine("%first", "%d")}{combine("%second", "%rows")}
        %y = moe.map (%a = %first, %b = %second) : !tokens, !tokens -> !tokens {ADD}"""
    for dispatcher in EXCHANGES:
        message = cpu.refuse(*written.write(body), *plan(1, 2, dispatcher))
        assert "one moe.dispatch and one moe.combine" in message
    written.assert_gives(body, written.combine(written.rows + written.x), "--ranks", 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--ranks 0", "expected between 1 and"),
        ("--ranks 1000000", "expected between 1 and"),
        ("--ranks 4 --parallel tp=3,ep=2", "takes 6 ranks, not 4"),
        ("--ranks 4 --parallel tp=2,tp=2", "expected the sharding"),
        ("--ranks 2 --parallel dp", "expected the sharding"),
        ("--ranks 2 --dispatcher ring", "expected the dispatcher"),
        ("--ranks 2 --token-layout striped", "expected the token layout"),
        ("--ranks 2 --dispatcher local --token-layout split", "needs replicated tokens"),
        ("--ranks 2 --dispatcher all-gather --no-reduce", "only the local dispatcher"),
        ("--ranks 2 --dispatcher all-to-all --capturable", "cannot be captured"),
        ("--ranks 2 --pipelining twice", "expected the pipelining"),
        ("--ranks 3 --dispatcher all-gather --batch-invariant", "a batch-invariant layer needs"),
        ("--ranks 2 --rank-tokens 1,2,3", "for each of the 2 ranks"),
        ("--ranks 2 --rank-tokens 3,-1", "a count of 0 or more"),
        ("--ranks 2 --rank-tokens 1,2 --token-layout replicated", "takes split tokens"),
        ("--ranks 2 --rank-tokens 1,2 --tokens 4", "adds up to 3"),
        ("--ranks 2 --chunk-tokens 0", "--chunk-tokens must be at least 1"),
        ("--ranks 2 --resident-layers 0", "resident layers"),
        ("--ranks 2 --timeout 0", "--timeout must be positive"),
        ("--ranks 2 --replays 3", "--replays needs --check"),
        ("--ranks 2 --solo", "needs --bench"),
        ("--ranks 2 --solo --bench --check", "takes no --check"),
        ("--ranks 2 --rendezvous 127.0.0.1:1", "ranks that a launcher starts"),
        ("--ranks 2 --target reference", "runs on one rank"),
    ],
)
def test_refused_options(moe_run, options, cause):
    assert cause in moe_run.refuse(EXAMPLE, *options.split())


GPU_MATRIX = [
    *itertools.product([1], [2], DISPATCHERS, ["bf16"]),
    *itertools.product([2], [1], DISPATCHERS, ["f32"]),
    *itertools.product([1], [4], DISPATCHERS, ["f32"]),
    *itertools.product([2], [2], [*DISPATCHERS, "auto"], ["bf16"]),
    (4, 1, "local", "bf16"),
]
PLAIN_MATRIX = [(2, 1, "local", "bf16"), *itertools.product([1], [2], EXCHANGES, ["bf16"])]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("backend", "tp", "ep", "dispatcher", "dtype"),
    [
        *(case("cuda", *values) for values in GPU_MATRIX),
        case("simulated", 2, 1, "local", "f32"),
        case("simulated", 1, 2, "all-gather", "bf16"),
        case("simulated", 2, 2, "all-to-all", "bf16"),
        case("simulated", 1, 4, "low-latency", "bf16"),
        case("simulated", 1, 2, "low-latency-nccl", "bf16"),
        *(
            case(backend, *values)
            for backend in ("simulated-plain", "cuda-plain")
            for values in PLAIN_MATRIX
        ),
        case("emulated", 3, 1, "local", "bf16"),
        case("emulated", 1, 3, "all-to-all", "bf16"),
        case("emulated", 2, 2, "low-latency", "bf16"),
    ],
)
def test_gpu_schedules(run, model, tp, ep, dispatcher, dtype):
    """Idle ranks; every token on the last experts; then any experts, in several rounds."""
    tokens = np.concatenate([model.crowded_tokens(32), model.tokens(37)])
    options = [*plan(tp, ep, dispatcher), "--chunk-tokens", 16, *write_input(run.folder, tokens)]
    report = run.check(model.folder, [1, 32, 0, 69], *options, dtype=dtype)
    assert_plan(report, tp, ep, dispatcher)


@pytest.mark.parametrize("backend", [case("cuda"), case("emulated")])
def test_gpu_schedules_split_replicated_tokens(run, model):
    options = [*plan(1, 2, "all-to-all"), "--token-layout", "replicated"]
    report = run.check(model.folder, [1, 301], *options)
    assert report["sharding"]["token_layout"] == "replicated"


@pytest.mark.parametrize(
    ("backend", "replays"), [case("cuda", 200), case("simulated", 6), case("cpu", 200)]
)
@pytest.mark.parametrize("dispatcher", [name for name in DISPATCHERS if name != "all-to-all"])
def test_replays(run, model, dispatcher, replays):
    """The inputs take turns, and two of them leave a rank with nothing to receive."""
    tokens = np.concatenate([model.tokens(21), model.crowded_tokens(14)])
    options = [*plan(1, 2, dispatcher), "--capturable", *write_input(run.folder, tokens)]
    report = run.check(model.folder, [7], *options, "--replays", replays)
    assert_plan(report, 1, 2, dispatcher)
