import json
import math
import random

import pytest

from experiments.forecast import answer
from experiments.forecast.check import GRID, Check, medians, rules
from experiments.forecast.model import Constants, Forecast, length_at, usual_drafter
from experiments.forecast.published import read_rows
from experiments.forecast.sizes import from_config, read_sizes
from experiments.forecast.write_up import forecast_write_up
from spec import Run
from spec.loading.options import conf_folder, hardware_named, presets
from target.checkpoint.config import Config
from target.load import open_checkpoint
from tests.files import tiny
from tests.rehearsal import real
from tests.support import shared, slow

GLM = "task=predict", "target=glm_5_2", "hardware=h200", "hardware.count=2", "predict.bits=2.6"


@pytest.fixture
def predict(cli):
    def run(*arguments):
        out = f"o{random.getrandbits(32)}"
        assert cli(*arguments, f"out={out}") is None
        return Run(out).summary

    return run


def test_the_published_rows():
    check = Check(read_rows(shared("reference/published-speedups.csv")))
    blind = check.blind()
    assert max(medians(check.given_one())) <= 0.05 and max(medians(blind)) <= 0.2
    assert all(min(medians(scores)) > max(medians(blind)) for scores in rules(blind).values())
    assert 0.7 <= sum(score.covered for score in blind) / len(blind) <= 0.9
    assert GRID[check.fit()] == Constants() and check.spread() == pytest.approx(answer.BLIND, abs=0.01)


def test_glms_sizes_are_the_published_ones():
    sizes, preset = read_sizes(str(real("config.json")), ""), presets()["glm_5_2"]
    assert sizes == from_config(Config(dict(preset.sizes), None))
    assert (sizes.fixed + sizes.routed + sizes.head) / 1e9 == pytest.approx(743.4, abs=0.4)
    assert sizes.routed * 8 / 256 * 2.625 / 8 / 1e9 == pytest.approx(7.43, abs=0.01)
    assert read_sizes(str(real("config-fp8.json")), "").bits == 8
    forecast = Forecast(sizes, usual_drafter(sizes), hardware_named("h200"))
    assert [forecast.experts(width) for width in (1, 4, 8)] == pytest.approx([8, 30.5, 57.4], abs=0.1)


@pytest.mark.parametrize("model", ["llama", "glm"])
def test_a_config_counts_what_the_checkpoint_holds(request, model):
    folder = request.getfixturevalue(model)
    weights, sizes = open_checkpoint(folder).weights, read_sizes(str(folder), "")
    held = [
        w.shape for name, w in weights.items() if len(w.shape) > 1 and "embed" not in name and "indexer" not in name
    ]
    assert sizes.fixed + sizes.routed == sum(map(math.prod, held))


def test_a_gguf_header_needs_no_weights(tmp_path):
    whole = tiny("glm-tiny-bf16.gguf")
    first = min(weight.offset for weight in open_checkpoint(whole).weights.values())
    (tmp_path / "head.gguf").write_bytes(whole.read_bytes()[:first])
    sizes, config = read_sizes(str(tmp_path / "head.gguf"), ""), read_sizes(str(tiny()), "")
    assert (sizes.routed, sizes.experts, sizes.top_k, sizes.cached) == (
        config.routed,
        config.experts,
        config.top_k,
        config.cached,
    )
    assert sizes.expert_bits == 16 and sizes.fixed == pytest.approx(config.fixed, rel=0.2)


def test_measured_figures_replace_estimates(predict):
    case = *GLM, "predict.k=3", "predict.accepted_length=2.5", "predict.baseline_tps=20"
    blind = predict(*case)
    assert (
        blind["baseline_tps"] == pytest.approx(20) and blind["speedup_low"] < blind["speedup"] < blind["speedup_high"]
    )
    assert predict(*case, "predict.round_ms=80")["speedup"] == pytest.approx(2.5 * 50 / 80)
    timed = predict(*case, "predict.timed_length=2", "predict.timed_speedup=1.2")
    assert timed["speedup"] == pytest.approx(1.5) and timed["speedup_high"] < 1.6
    parts = predict(*case, "predict.verify_ms=70", "predict.draft_ms=5")
    assert [parts["by_k"][2][key] for key in ("verify_steps", "draft_steps")] == pytest.approx([1.4, 0.1])
    outside = (parts["by_k"][2]["round_steps"] - 1.4) * 0.05
    assert 2.5 / (1.4 + outside * parts["break_even_tps"]) == pytest.approx(1)
    assert parts["best_speedup"] == parts["by_k"][parts["best_k"] - 1]["speedup"] >= parts["speedup"]


@pytest.mark.parametrize("stride", [4, slow(1)])
def test_presets_and_drafters_give_an_orderly_answer(predict, stride):
    rng = random.Random(0)
    for file in sorted((conf_folder() / "hardware").glob("[!l]*.yaml"))[::stride]:
        choices = f"target={rng.choice(list(presets()))}", f"drafter={rng.choice(['dspark', 'mtp', 'ngram'])}"
        summary = predict("task=predict", f"hardware={file.stem}", *choices, f"predict.requests={rng.choice([1, 32])}")
        rounds = [row["round_steps"] for row in summary["by_k"]]
        assert rounds == sorted(rounds) and 1 <= rounds[0] < 10
        assert summary["speedup"] <= summary["accepted_length"]


def test_own_numbers_and_this_machine(predict, monkeypatch):
    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 24)
    slow, fast = (
        predict("task=predict", "target=qwen3_8b", f"hardware.bandwidth_gbs={speed}", "hardware.tflops=50")
        for speed in (50, 100)
    )
    assert fast["baseline_tps"] == pytest.approx(2 * slow["baseline_tps"], rel=0.01)
    here = predict("task=predict")
    assert "(measured)" in here["assumptions"][1] and any("outside the checked range" in w for w in here["warnings"])


def test_it_sizes_what_a_run_would_load(predict):
    def said(*options):
        return "\n".join(predict(*options)["assumptions"])

    assert said(*GLM) == said(*GLM, "drafter.quant=q8_0") != said(*GLM, "drafter.quant=none")
    assert "Drafter: a pass for each draft" in said("task=predict", "target=smollm2_1_7b", "hardware=h200")
    small = "task=predict", "target=smollm2", "hardware=h200"
    wide, narrow = (predict(*small, f"cache.dtype={dtype}", "predict.context=1000") for dtype in ("f32", "f16"))
    assert wide["step_bytes"] - narrow["step_bytes"] == pytest.approx(1000 * 30 * 2 * 3 * 64 * 2, rel=0.01)


def test_mistakes(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 64, "vocab_size": 9, "num_attention_heads": 2}))
    assert "predict.accepted_length=4.5 is above K + 1" in cli(*GLM, "predict.k=3", "predict.accepted_length=4.5")
    assert "Did you mean 'h200'?" in cli("task=predict", "hardware=H20")
    assert "'num_hidden_layers' is missing" in cli(*GLM, "target.path=config.json")
    assert "predict.baseline_tps" in cli(*GLM, "predict.baseline_tps=0") + cli(*GLM, "predict.round_ms=3")
    assert "hardware.tflops" in cli("task=predict", "hardware.bandwidth_gbs=100")
    assert not (tmp_path / "runs").exists()


def test_every_preset_has_its_speeds():
    for file in (conf_folder() / "hardware").glob("*.yaml"):
        hardware = hardware_named(file.stem)
        assert hardware.name == file.stem and bool(hardware.bandwidth_gbs and hardware.tflops) == (file.stem != "local")


def test_lengths_at_other_k():
    assert [length_at(k, 1.75, 2) for k in (1, 2, 3)] == pytest.approx([1.5, 1.75, 1.875])
    assert (length_at(7, 4, 3), length_at(7, 1, 3)) == pytest.approx((8, 1), abs=1e-6)


def test_the_write_ups_case():
    panel = forecast_write_up()
    code = next(row for row in panel["rows"] if row["workload"] == "code")
    assert panel["needed_lengths"]["DSpark"][2] * code["speedups"][2] == pytest.approx(1.7 * 2.55)
