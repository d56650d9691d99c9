"""`replace_blocks` on transformers' blocks in a model whose type only a file describes."""

import json

import pytest
import torch
import transformers

from moe_mlir import Options
from moe_mlir.transformers import replace_blocks
from tiny_models import IDS, REST, assert_near, count_kernels

SIZES = REST | {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_local_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.3}
SHARED = {"shared_intermediate_size": 24}


@pytest.mark.parametrize(
    ("prefix", "settings", "alias"),
    [
        ("GptOss", {}, None),
        ("Llama4Text", {}, None),
        ("GraniteMoeShared", SHARED, None),
        ("GraniteMoeShared", SHARED, "own_width"),
    ],
)
@torch.no_grad()
def test_block_is_handled_as_that_of_the_type_it_is_like(tmp_path, prefix, settings, alias):
    stock = getattr(transformers, f"{prefix}Config")
    members, description = {"model_type": "own"}, {"like": stock.model_type}
    if alias:
        members["attribute_map"] = stock.attribute_map | {"shared_intermediate_size": alias}
        description["shared_width"] = [alias]
    config = type("OwnConfig", (stock,), members)(**SIZES, **settings)
    families = tmp_path / "families.json"
    families.write_text(json.dumps({"own": description}))
    torch.manual_seed(0)
    model = getattr(transformers, f"{prefix}Model")(config).eval()
    ids = IDS.view(2, -1)
    expected = model(ids).last_hidden_state
    replace_blocks(model, options=Options(chunk_tokens=1, families=families))
    with count_kernels() as calls:
        assert_near(model(ids).last_hidden_state, expected)
    assert calls == {"block": 1}
