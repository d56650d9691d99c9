"""What `serve` and `weights` take, and how whole models are compared."""

import pytest

from bench import options, serve


def measurement(*rates):
    return serve.Measurement("H100", "0.26.0", 60, 2, 4096, 0.98, list(rates[:-1]), rates[-1])


def test_each_ratio_is_to_the_best_of_its_column():
    outcomes = {
        "ours": measurement(240, 1100, 5000, 75000),
        "vllm": measurement(200, 500, 4000, 60000),
        "vllm-h200": measurement(100, 1000, 6250, 50000),
        "vllm:marlin": "it has no such kernel",
    }
    text = serve.render(options.parse(["serve"]), outcomes)
    assert "| Ours over vLLM's best | 1.20 | 1.10 | 0.80 | 1.25 |" in text
    assert text.endswith("- vllm:marlin: it has no such kernel\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve Qwen/Qwen3-30B-A3B", "or a folder with a config.json"),
        ("serve --contenders ours,sglang", "not 'sglang'"),
        ("serve --prefill 8", "expected --prefill PROMPTS,TOKENS"),
        ("serve --engine []", "a JSON object"),
        ("weights --layers 0", "expected a positive integer"),
        ("weights --suite mxfp4", "invalid choice"),
        ("weights --suite fp8 --shape gpt-oss-20b", "multiples of 128 for fp8"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit):
        options.parse(arguments.split())
    assert message in capsys.readouterr().err
