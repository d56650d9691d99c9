"""Every layer in one command, MTP layers, and models in the Hub's cache."""

import dataclasses
import json
import os
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import EXAMPLE, FIXTURES, Case, Shape
from sharded import case, plan

SHAPE = Shape(hidden=32, width=16, experts=4, top_k=2)
#: Layer 1 is dense, and layer 4 predicts further tokens.
PREFIXES = {0: "model.layers.0", 2: "model.layers.2", 3: "model.layers.3", 4: "mtp.layers.0"}


def write_model(folder, prefixes=PREFIXES, change=lambda tensors: None):
    folder.mkdir()
    tensors = {}
    for layer, prefix in prefixes.items():
        random = np.random.default_rng(layer)
        for name, shape in SHAPE.tensor_shapes().items():
            values = random.normal(0, shape[-1] ** -0.5, shape)
            # Its router has another type, and so its layer another shape.
            dtype = np.float32 if layer == 3 else np.float16
            tensors[name.replace("model.layers.0", prefix)] = values.astype(dtype)
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    SHAPE.write_config(folder, num_hidden_layers=4, mlp_only_layers=[1], mtp_num_hidden_layers=1)
    return folder


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.mark.quick
def test_each_layer_runs_as_it_does_alone(cpu, model):
    options = ("--tokens", "1,5", "--check")
    report = cpu.report(model, "--layer", "all", *options, "--cache-dir", "")
    assert (report["shapes"], report["cached"]) == (2, False)
    alone = [cpu.report(model, "--layer", layer, *options)["runs"] for layer in PREFIXES]
    assert report["runs"] == [run for runs in alone for run in runs]
    assert [run["layer"] for run in report["runs"]] == [0, 0, 2, 2, 3, 3, 4, 4]
    assert len({run["output_rms"] for run in report["runs"]}) == 8


def test_progress_and_table(cpu, model):
    result = cpu(model / "config.json", "--layer", "all", "--check", "--bench", "--quick")
    assert re.findall(r"layer (\d), (\d) of 3", result.stderr) == [
        ("0", "1"),
        ("2", "2"),
        ("3", "3"),
    ]
    assert result.stderr.count("random weights") == 1
    assert re.findall(r"(?m)^ +(\d) +16 .* passed( +[\d.]+){2}$", result.stdout)[2][0] == "3"
    assert result.stdout.endswith("3 layers, of 1 shape\n")


@pytest.mark.parametrize("backend", [case("cpu"), case("simulated"), case("cuda")])
def test_on_several_ranks(run, model):
    report = run.report(model, "--layer", "all", "--check", *plan(1, 2, "all-to-all"))
    assert [(own["layer"], own["check"]["passed"]) for own in report["runs"]] == [
        (layer, True) for layer in PREFIXES
    ]
    assert report["sharding"]["ep"] == 2


@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("cpu", 2), ("simulated", 2)])
def test_failed_check_stops_no_other_layer(run, tmp_path, ranks):
    def overflow(tensors):
        for name in tensors:
            if name.startswith("model.layers.2.mlp.experts"):
                tensors[name] *= 1000

    model = write_model(tmp_path / "model", change=overflow)
    result = run(model, "--layer", "all", "--check", "--dtype", "f16", "--ranks", ranks, status=1)
    assert re.findall("passed|FAILED", result.stdout) == ["passed", "FAILED", "passed", "passed"]
    assert "the check of layer 2 failed" in result.stderr


def test_damaged_layer_ends_the_table(cpu, tmp_path):
    lost = "model.layers.3.mlp.gate.weight"
    model = write_model(tmp_path / "model", change=lambda tensors: tensors.pop(lost))
    result = cpu(model, "--layer", "all", status=1)
    assert "2 layers" in result.stdout
    assert re.search(f"layer 3: .*{lost}", result.stderr)


def test_mtp_layer_that_was_not_published_is_left_out(cpu, tmp_path):
    model = write_model(tmp_path / "model", {k: v for k, v in PREFIXES.items() if k < 4})
    assert [run["layer"] for run in cpu.report(model, "--layer", "all")["runs"]] == [0, 2, 3]
    assert "no MoE tensors for layer 4" in cpu.refuse(model, "--layer", 4)
    assert "the MTP layers with experts are 4" in cpu.refuse(model, "--layer", 5)


@pytest.mark.parametrize("prefix", ["model.layers.4", "mtp.0", "model.mtp.layers.0"])
def test_names_of_an_mtp_layer(cpu, model, tmp_path, prefix):
    other = write_model(tmp_path / "other", {4: prefix})
    assert (cpu.output(other, "--layer", 4) == cpu.output(model, "--layer", 4)).all()


def test_mtp_module_of_several_layers(cpu, tmp_path):
    config = {"model_type": "nemotron_h", "layers_block_type": ["moe", "mamba"]}
    config |= {"num_nextn_predict_layers": 2, "mtp_layers_block_type": ["attention", "moe"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "with experts are 3, 5" in cpu.refuse(tmp_path / "config.json", "--layer", 2)


def test_folder_of_inputs(cpu, model, tmp_path):
    folder = tmp_path / "recorded"
    folder.mkdir()
    assert "has the inputs of no MoE layer" in cpu.refuse(model, "--layer=all", "--input", folder)
    for layer in 2, 3:
        tokens = np.ones((layer + 5, 32), np.float32)
        save_file({"hidden_states": tokens}, folder / f"inputs-{layer}.safetensors")
    result = cpu(model, "--layer", "all", "--input", folder, "--json")
    assert [run["tokens"] for run in json.loads(result.stdout)["runs"]] == [7, 8]
    assert result.stderr.count(f"without inputs in {folder}: 0, 4") == 1
    one = (model, "--layer", 3, "--input", folder)
    assert len(cpu.output(*one)) == 8
    assert "--input reads" in cpu.refuse(*one, "--output", folder / "inputs-3.safetensors")


@pytest.mark.parametrize(
    "options",
    [["--output", "y.npy"], ["--record-loads", "y.json"], ["--emit", "moe"], ["--explain"]],
)
def test_option_for_one_layer_is_refused(cpu, model, options):
    assert "takes no --layer all" in cpu.refuse(model, "--layer", "all", *options)


def test_other_layers_are_refused(cpu, model):
    assert "a number or all, got 'every'" in cpu.refuse(model, "--layer", "every")
    assert "is one layer" in cpu.refuse(EXAMPLE, "--layer", "all")
    assert cpu.report(EXAMPLE)["runs"][0]["layer"] is None


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_name_on_the_hub(cpu, tmp_path, monkeypatch, variable, below):
    repository = tmp_path / "cache" / below / "models--example--moe-1.5B"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs/pr").mkdir(parents=True)
    for branch, commit, name in ("main", "a" * 40, "olmoe"), ("pr/7", "b" * 40, "granitemoe"):
        (repository / "refs" / branch).write_text(commit)
        (repository / "snapshots" / commit).symlink_to(Case(FIXTURES / name).model)
    others = {k: v for k, v in os.environ.items() if not re.match("HF_|HUGGING|XDG_CACHE", k)}
    run = dataclasses.replace(cpu, environment=others | {variable: str(tmp_path / "cache")})
    monkeypatch.chdir(tmp_path)

    def read(model):
        return run(model, "--emit", "moe").stdout

    name = "example/moe-1.5B"
    assert read(name) == read(FIXTURES / "olmoe/model")
    assert read(f"{name}@pr/7") == read(f"{name}@{'b' * 40}") == read(FIXTURES / "granitemoe/model")
    assert "lacks that revision" in run.refuse(f"{name}@v2")
    assert "`hf download example/other`" in run.refuse("example/other")
    (tmp_path / "example").mkdir()
    (tmp_path / name).symlink_to(FIXTURES / "phimoe/model")
    assert read(name) == read(FIXTURES / "phimoe/model")
