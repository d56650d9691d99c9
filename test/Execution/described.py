"""The model that docs/families.md describes: DeepSeek V3 under other names."""

import json
import re
import shutil

from safetensors.numpy import load_file, save_file

from harness import FIXTURES, ROOT, Case

[EXAMPLE] = re.findall(r"(?s)```json\n(.*?)```", (ROOT / "docs/families.md").read_text())


def make_example(folder):
    """Returns the case, and the file that describes it."""
    case = Case(shutil.copytree(FIXTURES / "deepseek_v3-two-shared", folder / "example"))
    config = json.loads((case.model / "config.json").read_text())
    config["model_type"] = "example_moe"
    config["expert_count"] = config.pop("n_routed_experts")
    config["route_scale"] = config.pop("routed_scaling_factor")
    (case.model / "config.json").write_text(json.dumps(config))
    tensors = {
        name.replace(".mlp.", ".ffn.").replace(
            "gate.e_score_correction_bias", "expert_bias"
        ): values
        for name, values in load_file(case.model / "model.safetensors").items()
    }
    save_file(tensors, case.model / "model.safetensors")
    (folder / "families.json").write_text(EXAMPLE)
    return case, folder / "families.json"
