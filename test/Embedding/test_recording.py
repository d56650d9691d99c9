"""`record_layers`, beside the models' own routers and moe-run."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import AriaTextConfig, AutoConfig, AutoModel, PreTrainedTokenizerFast

from harness import FIXTURES, Case
from moe_mlir import MoeError, _hf_recording
from moe_mlir.transformers import record_layers, replace_blocks
from tiny_models import (
    IDS,
    LAYERS,
    MODES,
    OPTIONS,
    REST,
    assert_alike,
    assert_near,
    get_block,
    make_model,
)

# Padding on either side.
MASK = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1]])
BATCH = {"input_ids": IDS.view(2, 6), "attention_mask": MASK}
IS_REAL = MASK.flatten().bool()
#: Between them, these have every way in which a layer gets its tokens and passes on its choices.
FAMILIES = ["deepseek_v3", "deepseek_v4-hash", "gemma4", "gpt_oss", "llama4", "nemotron_h-latent"]


def read(folder, layer):
    loads = json.loads((folder / f"loads-{layer}.json").read_text())
    assert loads["version"] == 1
    return load_file(folder / f"inputs-{layer}.safetensors"), loads["loads"]


def describe_state(model):
    tables = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks")
    return [(m.training, [list(getattr(m, table)) for table in tables]) for m in model.modules()]


def assert_moe_run_agrees(moe_run, model, folder, layer):
    """It chooses for the recorded inputs as the model did, and balances the recorded loads."""
    args = [model, "--layer", layer]
    counted = moe_run.folder / "counted.json"
    inputs = ["--input", folder / f"inputs-{layer}.safetensors", "--record-loads", counted]
    assert moe_run(*args, *inputs, "--dtype=f32", "--target=cpu").stderr == ""
    loads = read(folder, layer)[1]
    assert json.loads(counted.read_text())["loads"] == loads
    balance = ["--balance", folder / f"loads-{layer}.json", "-o", moe_run.folder / "placement.json"]
    assert moe_run.report(*args, *balance, "--ranks=2")["loads"]["experts"] == loads


@pytest.mark.parametrize("mode", [None, *MODES])
@torch.no_grad()
def test_files_hold_what_the_routers_saw_and_chose(tmp_path, mode):
    stock, model, tokens = make_model(), make_model(mode), []
    for layer in range(LAYERS):
        get_block(stock, layer).gate.register_forward_pre_hook(lambda _, args: tokens.extend(args))
    logits = stock(**BATCH, output_router_logits=True).router_logits
    state = describe_state(model)
    assert record_layers(model, [BATCH, BATCH], tmp_path / "new/run") == [0, 1]
    assert describe_state(model) == state
    assert os.listdir(tmp_path / "new") == ["run"]
    assert len(os.listdir(tmp_path / "new/run")) == 2 * LAYERS
    assert len({path.stat().st_mode for path in (tmp_path / "new/run").iterdir()}) == 1
    for layer in range(LAYERS):
        inputs, loads = read(tmp_path / "new/run", layer)
        assert inputs.keys() == {"hidden_states"}
        assert_near(inputs["hidden_states"], tokens[layer][IS_REAL].repeat(2, 1))
        chosen = logits[layer][IS_REAL].topk(2).indices
        assert loads == (2 * chosen.flatten().bincount(minlength=4)).tolist()
    assert_alike(model, stock, **({mode: LAYERS} if mode else {}))


@pytest.mark.parametrize("name", FAMILIES)
def test_moe_run_reads_the_files(moe_run, tmp_path, name):
    case = Case(FIXTURES / name)
    model = AutoModel.from_pretrained(case.model, dtype=torch.float32)
    ids = BATCH["input_ids"] % model.config.get_text_config().vocab_size
    batch = BATCH | {"input_ids": ids}
    assert case.layer in record_layers(model, batch, tmp_path / "run")
    inputs, _ = read(tmp_path / "run", case.layer)
    assert len(inputs.pop("hidden_states")) == MASK.sum()
    further = {"input_ids": ids.flatten()[IS_REAL].tolist()} if name.endswith("-hash") else {}
    assert {key: tensor.tolist() for key, tensor in inputs.items()} == further
    assert_moe_run_agrees(moe_run, case.model, tmp_path / "run", case.layer)


def test_experts_that_choose_for_themselves(moe_run, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = AutoModel.from_config(AriaTextConfig(**REST, **sizes, initializer_range=0.3))
    model.save_pretrained(tmp_path / "model")
    record_layers(model, BATCH, tmp_path / "run")
    assert_moe_run_agrees(moe_run, tmp_path / "model", tmp_path / "run", 0)


@pytest.mark.parametrize(
    ("model_type", "settings", "bias"),
    [
        ("zaya", {"num_experts": 4, "moe_intermediate_size": 16}, "gate.balancing_biases"),
        (
            "longcat_flash",
            {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2, "num_layers": 2}
            | {"expert_ffn_hidden_size": 16, "ffn_hidden_size": 16, "qk_rope_head_dim": 16},
            "router.e_score_correction_bias",
        ),
    ],
)
def test_choices_without_weights_are_no_load(moe_run, tmp_path, model_type, settings, bias):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(model_type, **REST, **sizes, **settings))
    model.layers[1].mlp.state_dict()[bias][-1] = 0.2
    model.save_pretrained(tmp_path / "model")
    record_layers(model, BATCH, tmp_path / "run")
    assert 0 < sum(read(tmp_path / "run", 1)[1]) < MASK.sum() * model.config.num_experts_per_tok
    assert_moe_run_agrees(moe_run, tmp_path / "model", tmp_path / "run", 1)


def test_text_with_chosen_layers_and_fewer_inputs(tmp_path):
    words = Tokenizer(WordLevel({word: n for n, word in enumerate("?abcdefg")}, "?"))
    words.pre_tokenizer = Whitespace()
    tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=words), make_model()
    texts = iter(["a b c", "", "d e f g", "a"])
    keywords = {"tokenizer": tokenizer, "layers": [1], "max_input_tokens": 5}
    assert record_layers(model, texts, tmp_path / "text", **keywords) == [1]
    assert sorted(os.listdir(tmp_path / "text")) == ["inputs-1.safetensors", "loads-1.json"]
    batches = [{"input_ids": torch.tensor([ids])} for ids in ([1, 2, 3], [4, 5, 6, 7], [1])]
    record_layers(model, batches, tmp_path / "ids")
    (few, loads), (whole, all_loads) = read(tmp_path / "text", 1), read(tmp_path / "ids", 1)
    assert loads == all_loads
    assert sum(loads) == 2 * 8
    assert torch.equal(few["hidden_states"], whole["hidden_states"][:5])


def test_model_in_training_is_recorded_without_noise(tmp_path):
    model = make_model()
    record_layers(model, BATCH, tmp_path / "eval")
    model.train().model.norm.eval()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    state = describe_state(model)
    record_layers(model, BATCH, tmp_path / "train")
    assert describe_state(model) == state
    assert_near(read(tmp_path / "train", 1), read(tmp_path / "eval", 1))


def test_failures_leave_neither_hooks_nor_files(tmp_path, monkeypatch):
    def fill_the_disk(path, loads):
        raise OSError("no space left")

    model = make_model().train()
    state = describe_state(model)
    with pytest.raises(IndexError):
        record_layers(model, [BATCH, {"input_ids": IDS + 100}], tmp_path / "run")
    monkeypatch.setattr(_hf_recording, "write_loads", fill_the_disk)
    with pytest.raises(OSError, match="no space left"):
        record_layers(model, BATCH, tmp_path / "run")
    assert describe_state(model) == state
    assert os.listdir(tmp_path) == []


def test_files_of_others_are_kept(tmp_path):
    def write_meanwhile():
        yield BATCH
        (tmp_path / "run").mkdir()
        (tmp_path / "run/loads-0.json").write_text("mine")

    model = make_model()
    with pytest.raises(OSError, match="not empty"):
        record_layers(model, write_meanwhile(), tmp_path / "run")
    with pytest.raises(FileExistsError, match="exists already; a recording needs a new folder"):
        record_layers(model, BATCH, tmp_path / "run")
    assert [path.name for path in tmp_path.rglob("*")] == ["run", "loads-0.json"]
    assert (tmp_path / "run/loads-0.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("texts", "keywords", "error", "message"),
    [
        ("text", {}, TypeError, "found str without one"),
        (BATCH, {"tokenizer": print}, TypeError, "found dict with one"),
        ({"input_ids": [[1, 2]]}, {}, TypeError, "return_tensors"),
        ({"input_ids": IDS}, {}, ValueError, "padding token 3, so it needs an 'attention_mask'"),
        (BATCH | {"attention_mask": MASK[0]}, {}, ValueError, r"of \[2, 6\], found \[6\]"),
        (BATCH | {"attention_mask": 0 * MASK}, {}, MoeError, "no tokens but padding"),
        ([], {}, MoeError, "nothing to record"),
        (BATCH, {"layers": [1, 2]}, ValueError, r"MoE layers \[0, 1\], found \[1, 2\]"),
        (BATCH, {"layers": []}, ValueError, r"found \[\]"),
        (BATCH, {"max_input_tokens": 0}, ValueError, "at least 1, found 0"),
    ],
)
def test_bad_arguments(tmp_path, texts, keywords, error, message):
    model = make_model()
    model.config.pad_token_id = 3
    with pytest.raises(error, match=message):
        record_layers(model, texts, tmp_path / "run", **keywords)
    assert os.listdir(tmp_path) == []


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_models_that_cannot_be_recorded(tmp_path, one_rank):
    def refuse(model, message):
        with pytest.raises(MoeError, match=message):
            record_layers(model, BATCH, tmp_path / "run")

    config = AutoConfig.for_model("qwen2", **REST, hidden_size=32, num_hidden_layers=0)
    refuse(AutoModel.from_config(config), "Qwen2Model has no MoE layer")
    model = make_model()
    block = get_block(model)
    forward = block.forward
    block.forward = lambda tokens: tokens
    refuse(model, r"'model\.layers\.1\.mlp': it does not give all choices to its experts")
    block.forward = lambda tokens: forward(tokens[:, :1])
    refuse(model, "it has routed 2 tokens for a batch of 12")
    model.config.num_hidden_layers = 1
    refuse(model, "to run once for a batch, found 0")
    model = make_model()
    replace_blocks(model, group=one_rank, options=OPTIONS)
    refuse(model, "cannot record a sharded model")
