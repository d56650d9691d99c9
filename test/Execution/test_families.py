"""Model types that a file describes, and those that none does."""

import json
import re

import pytest

from described import make_example
from harness import FIXTURES, ROOT, Case, assert_close

pytestmark = pytest.mark.quick
BUILT_IN = json.loads((ROOT / "lib/Runtime/Model/Families.json").read_text())
MIXTRAL = Case(FIXTURES / "mixtral")
EXACT = ("--target", "reference", "--dtype", "f32")


@pytest.fixture
def write(tmp_path):
    def write_json(content, name="families.json"):
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    return write_json


def read_config(name):
    return json.loads((FIXTURES / name / "model/config.json").read_text())


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_example_of_the_manual(moe_run, tmp_path, start):
    case, families = make_example(tmp_path)
    families.write_text(start + families.read_text(), newline="\r\n")
    assert_close(moe_run.output(*case.args, *EXACT, "--families", families), case.expected, 1e-5)
    assert "example_moe" in moe_run.refuse(*case.args)


def test_description_comes_before_a_built_in_wrapper(moe_run, write):
    families = write({"qwen3_5_moe_text": {"like": "qwen3_5_moe_text", "scale": 3}})
    model = FIXTURES / "qwen3_5_moe/model"
    assert "scale 3.0" in moe_run(model, "--families", families, "--emit", "moe").stdout


def test_descriptions_inherit_from_each_other(moe_run, write):
    families = write({"base": {"like": "mixtral", "top_k": 5}, "own": {"like": "base"}})
    config = write(read_config("mixtral") | {"model_type": "own"}, "config.json")
    assert "top_k 5" in moe_run(config, "--families", families, "--emit", "moe").stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"like": "nothing"}, "'like' to be a known model type, found \"nothing\""),
        ({"like": 3}, "'like' to be a known model type, found 3"),
        ({"topk": 2}, 'mixtral: unknown field "topk"'),
        ({"top_k": "two"}, "'top_k' to be an integer"),
        ({"top_k": []}, "'top_k' to name a key"),
        ({"top_k": ["moe_k"]}, "the key 'moe_k' is missing"),
        ({"defaults": {"hidden_size": 1.5}}, "defaults: expected 'hidden_size' to be an integer"),
        ({"defaults": [1]}, "defaults: expected an object"),
        ({"scoring": "tanh"}, '"tanh"; expected one of softmax'),
        ({"limit": -1}, "not negative"),
        ({"step_offset": -1}, "'step_offset' to be from 0"),
        ({"shared_experts": 1}, "needs 'tensors.shared'"),
        ({"latent_width": 8}, "needs 'tensors.to_latent'"),
        ({"limit": 1, "tensors": {"experts": "experts.{up,down}"}}, "which need a gate"),
        ({"pins": {"num_experts_per_tok": [1, 3]}}, "mixtral needs 1 or 3"),
        ({"tensors": {"gate": "x"}}, 'tensors: unknown field "gate"'),
        ({"tensors": {"router": []}}, "'router' to hold a name"),
        ({"tensors": {"router": "{e}.gate"}}, "only 'experts' can hold {e}"),
        ({"tensors": {"router": "{e+8}.gate"}}, "only 'experts' can hold {e}"),
        ({"tensors": {"correction": {"name": "b", "part": 2, "parts": 2}}}, "'part' from 0"),
        ({"tensors": {"experts": []}}, "'experts' to hold a layout"),
        ({"tensors": {"experts": "experts.{e}.w"}}, "two or three in the last braces"),
        ({"tensors": {"experts": "experts"}}, "two or three in the last braces"),
        ({"tensors": {"experts": ["{a,b}", "{a,b,c}"]}}, "all layouts to have a gate, or none"),
        ({"tensors": {"experts": {"names": "{a,b,c}", "interleaved": True}}}, "be interleaved"),
        ({"tensors": {"layer_prefixes": "model.0.layers."}}, "hold no number"),
        ({"note": "x" * 70000}, "at most 65536 bytes"),
    ],
    ids=lambda value: None if isinstance(value, dict) else value[:24],
)
def test_bad_description(moe_run, write, changes, message):
    families = write({"mixtral": {"like": "mixtral"} | changes})
    assert message in moe_run.refuse(MIXTRAL.model, "--families", families, "--emit", "moe")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "a description for each model type"),
        ({"like": "mixtral"}, "like: expected an object"),
        ({"a": {"like": "b"}, "b": {"like": "a"}}, "in a circle"),
    ],
)
def test_bad_file(moe_run, write, content, message):
    assert message in moe_run.refuse(MIXTRAL.model, "--families", write(content))


def test_file_is_never_replaced(moe_run, write):
    families = write({"own": {"like": "mixtral"}})
    options = ("--families", families, "--emit", "moe", "-o", families)
    assert "--families" in moe_run.refuse(MIXTRAL.model, *options)
    assert "own" in json.loads(families.read_text())


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "ernie4_5_moe", "deepseek_v4", "gemma4"])
def test_unknown_type_is_told_a_family_that_fits(moe_run, write, name):
    config = write(read_config(name) | {"model_type": "newcomer"}, "config.json")
    [hint] = re.findall(r"starting from (.*)", moe_run.refuse(config))
    families = write(json.loads(hint))
    original = FIXTURES / name / "model/config.json"
    layer = moe_run(config, "--families", families, "--emit", "moe").stdout
    assert layer == moe_run(original, "--emit", "moe").stdout


def test_dense_model_is_told_no_family(moe_run, write):
    config = write({"model_type": "llama", "hidden_size": 8}, "config.json")
    assert "its keys fit no known family" in moe_run.refuse(config)


def test_expert_capacity_is_refused(moe_run, write):
    assert "capacity" in moe_run.refuse(write({"model_type": "nllb-moe"}, "config.json"))


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"model_type": "step3p5", "moe_layers_enum": "2, 4,5"}, "2, 4-5"),
        ({"model_type": "mimo_v2_flash", "moe_layer_freq": [0, 1, 0, 1, 1, 0]}, "1, 3-4"),
        ({"model_type": "jamba", "expert_layer_period": 3, "expert_layer_offset": 2}, "2, 5"),
    ],
)
def test_layers_as_they_are_published(moe_run, write, settings, layers):
    config = write(settings | {"num_hidden_layers": 6}, "config.json")
    assert moe_run.refuse(config, "--layer", 0).endswith(f"the MoE layers are {layers}\n")


def test_manual_lists_every_type():
    manual = (ROOT / "docs/models.md").read_text()
    tables = manual[manual.index("## Supported models") : manual.index("## Configurations")]
    cells = [line.split("|")[2] for line in tables.splitlines() if line.startswith("| ")]
    listed = set()
    for name, star in re.findall(r"`([\w-]+)`(\\\*)?", " ".join(cells)):
        listed |= {name, f"{name}_text"} if star else {name}
    assert listed - {"model_type"} == set(BUILT_IN)


def test_manual_explains_every_field():
    source = (ROOT / "lib/Runtime/Model/Family.cpp").read_text()
    fields = set(re.findall(r'\b(?:key|read|enter|find)\("(\w+)"', source))
    assert len(fields) > 50
    manual = (ROOT / "docs/families.md").read_text()
    assert fields <= set(re.findall(r'[`"](\w+)[`"]', manual))
