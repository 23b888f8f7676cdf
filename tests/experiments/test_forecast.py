import json
import random
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from experiments.forecast import answer
from experiments.forecast.check import GRID, Check, medians, rules
from experiments.forecast.configs import from_config
from experiments.forecast.drafters import DrafterSizes
from experiments.forecast.formats import bits_named
from experiments.forecast.model import Constants, Forecast, length_at
from experiments.forecast.passes import Passes
from experiments.forecast.placing import placer_for
from experiments.forecast.published import read_rows
from experiments.forecast.routing import Routing
from experiments.forecast.write_up import forecast_write_up
from spec import Run
from spec.engine.options import EngineOptions
from spec.loading.memory import MemoryEstimate
from spec.loading.options import TargetSettings, conf_folder, hardware_named, presets
from spec.loading.resolve import resolve
from target.checkpoint.config import Config
from target.machine.placement import GIB, Hardware
from tests.files import as_gguf, tiny
from tests.support import shared, slow

GLM = "task=predict", "target=glm_5_2", "hardware=h200", "hardware.count=2", "predict.bits=2.6"
TWO_BIT = "task=predict", "target=glm_5_2", "predict.bits=6.5", "predict.expert_bits=2.4"
EXPERT_BYTES = 75 * 8 * 3 * 6144 * 2048 * 2.4 / 8  # that a token reads


@pytest.fixture
def predict(cli):
    def run(*arguments):
        out = f"o{random.getrandbits(32)}"
        assert cli(*arguments, f"out={out}") is None
        return Run(out).summary

    return run


@pytest.mark.slow
def test_the_published_rows():
    check = Check(read_rows(shared("reference/published-speedups.csv")))
    blind = check.blind()
    assert max(medians(check.given_one())) <= 0.05 and max(medians(blind)) <= 0.1
    glm = [abs(score.error) for score in blind if "GLM" in score.row.label]
    assert len(glm) == 6 and max(glm) <= 0.2 and answer.BLIND**2 < 1.6
    assert all(min(medians(scores)) > max(medians(blind)) for scores in rules(blind).values())
    assert 0.8 <= sum(score.covered for score in blind) / len(blind) <= 0.9
    assert GRID[check.fit()] == Constants() and check.spread() == pytest.approx(answer.BLIND, abs=0.01)


def test_experts_in_the_hosts_memory_are_priced_at_its_speed(predict):
    home = *TWO_BIT, "hardware=rtx_5090", "hardware.host_gib=256"
    summary = predict(*home, "hardware.host_bandwidth_gbs=90", "offload.experts=78")
    assert 0.5 < summary["baseline_tps"] * EXPERT_BYTES / 90e9 < 0.8
    assert summary["fits"] and summary["placement"]["host_bytes"] == pytest.approx(32 * EXPERT_BYTES, rel=0.01)
    assert "reading the host's memory" in summary["verdict"][2]
    faster = predict(*home, "hardware.host_bandwidth_gbs=180")
    assert 1.5 < faster["baseline_tps"] / summary["baseline_tps"] < 2  # the GPU's part takes as long as before
    assert faster["placement"]["host_bytes"] < summary["placement"]["host_bytes"]  # the GPU takes what it can


@pytest.mark.slow
def test_what_fits_no_memory_is_refused_or_read_from_disk(cli, predict):
    home = *TWO_BIT, "hardware=rtx_5090", "hardware.host_gib=64"
    assert all(part in cli(*home) for part in ("216.6 GiB", "60.8 GiB is usable", "hardware.disk_gbs"))
    slow, fast = (predict(*home, f"hardware.disk_gbs={speed}") for speed in (1, 7))
    assert slow["baseline_tps"] < fast["baseline_tps"] / 3 and fast["placement"]["host_bytes"] <= 60.8 * GIB
    assert predict(*home, "offload.cache_gib=8", "hardware.disk_gbs=7")["baseline_tps"] < fast["baseline_tps"]
    small = "task=predict", "target=qwen3_8b", "hardware=m4"
    assert "GiB short" in cli(*small, "hardware.memory_gib=8", "predict.bits=16")
    assert "GiB short" in cli(*small, "hardware.memory_gib=2")


@pytest.mark.slow
def test_a_tier_that_was_not_described_is_named(predict):
    summary = predict(*TWO_BIT, "hardware=cpu_desktop")
    assert not summary["fits"] and "needs a disk" in summary["verdict"][0] and summary["baseline_tps"] < 3
    assert any("Give hardware.disk_gbs" in line for line in summary["assumptions"])
    measured = predict(*TWO_BIT, "hardware=rtx_5090", "predict.baseline_tps=50")  # which no host's memory gives
    assert measured["placement"]["step_shares"]["devices"] == 1 and "do not fit" in measured["warnings"][-1]


@pytest.mark.slow
def test_the_verdict(predict):
    summary = predict(*TWO_BIT, "hardware=m3_ultra")
    said, best = " ".join(summary["verdict"]), summary["drafters"][0]
    assert {row["drafter"] for row in summary["drafters"]} == {"dspark", "mtp", "ngram"}
    assert best["tps"] == max(row["tps"] for row in summary["drafters"])
    assert all(part in said for part in ("It fits M3 Ultra", "Metal", f"drafter={best['drafter']} at K={best['k']}"))
    untrained = predict("task=predict", f"target.path={tiny()}", "hardware=h200")["verdict"]
    assert any("No DSpark is known" in line for line in untrained)


@pytest.mark.slow
def test_the_measurement_that_is_advised_narrows_the_range_as_promised(predict):
    figures = {"predict.accepted_length": 2.5, "predict.baseline_tps": 50, "predict.round_ms": 40}
    given, promised = [], None
    while True:
        summary = predict(*GLM, "predict.k=3", *given)
        assert promised in (None, pytest.approx(summary["speedup_high"] / summary["speedup_low"]))
        if not (advice := summary["next_measurement"]):
            break
        given, promised = [*given, f"{advice['setting']}={figures.pop(advice['setting'])}"], advice["range_ratio"]
    assert not figures


@pytest.mark.slow
def test_a_users_counts_of_experts(cli, predict, glm):
    for given in ("{2: 12, 4: 18}", '{"1": 8, "2": 12, "4": 18}', "{2:12,4:18}"):
        experts = [row["experts"] for row in predict(*GLM, f"predict.distinct_experts={given}")["by_k"]]
        assert experts[0] == pytest.approx(12) and experts[2] == pytest.approx(18) and 18 < experts[6] < 36
    target = f"target.path={glm}", "drafter=ngram"
    assert cli("task=bench", *target, "prompt=Hi", "max_new_tokens=30", "ignore_eos=true", "repeats=1", "out=b") is None
    summary = predict("task=predict", *target, "hardware=h200", "predict.distinct_experts=b")
    assert summary["by_k"][2]["experts"] == pytest.approx(Run("b").summary["distinct_experts"]["4"])
    for given in ("{}", "{2: many}", "{0: 3}", "absent", "13", "{2: 17}", "{2: 15, 3: 9}", "{2: NaN}"):
        assert "predict.distinct_experts" in cli(*GLM, f"predict.distinct_experts={given}")


def test_lookup_pays_only_in_rounds_with_a_match(predict):
    def share(*options):
        last = predict(*GLM, "predict.k=4", "predict.accepted_length=1.3", *options)["by_k"][3]
        return (last["round_steps"] - 1) / (last["verify_steps"] - 1)

    short, long = (share("drafter=ngram", f"predict.context={context}") for context in (150, 4000))
    assert 0.3 < short < long < 1 == pytest.approx(share("drafter=ngram", "predict.accepted_length=5"))


@pytest.mark.slow
def test_lookup_follows_the_workload(cli, predict):
    line = "task=predict", "target=smollm2_1_7b", "hardware=cpu_desktop", "predict.bits=Q4_K_M", "drafter=ngram"
    chat, editing = (predict(*line, f"predict.workload={name}") for name in ("chat", "editing"))
    assert 1 <= chat["speedup_low"] < chat["speedup"] < 1.2 and 2 < editing["speedup"] < editing["accepted_length"]
    assert chat["lookup_by_workload"]["editing"]["speedup"] == editing["speedup"]
    assert editing["command"].endswith("drafter=ngram") and editing["adaptive"]
    fixed = predict(*line, "predict.workload=chat", "predict.k=7")  # which verifies the drafts that do not pay too
    assert fixed["speedup"] < chat["speedup"] < chat["accepted_length"] < fixed["accepted_length"]
    timed = predict(*line, "predict.k=3", "predict.baseline_tps=20", "predict.round_ms=60")
    assert timed["speedup"] == pytest.approx(timed["accepted_length"] * 50 / 60)
    assert "Choose from: chat, code, math, editing" in cli(*line, "predict.workload=poetry")


@pytest.mark.slow
def test_the_range_and_break_even_are_those_of_the_recommended_k(predict):
    line = *TWO_BIT, "hardware=m3_ultra", "drafter=mtp"
    free = predict(*line)
    assert free["k"] == free["best_k"] == max(free["by_k"], key=lambda row: row["speedup"])["k"] < 7
    there, block = (predict(*line, f"predict.k={k}") for k in (free["k"], 7))
    for key in ("speedup", "speedup_low", "speedup_high", "break_even_tps"):
        assert free[key] == pytest.approx(there[key]) != block[key]
    best = free["drafters"][0]  # which is said in full, whatever K and drafter the table is for
    said = f"at K={best['k']}, which gives {best['speedup']:.2f}x ({best['speedup_low']:.2f} to"
    assert said in str(free["verdict"]) and said in str(block["verdict"])


def test_the_best_usual_type_that_fits_is_taken_and_named(predict):
    line = "task=predict", "target=glm_5_2", "hardware=m3_ultra"
    summary = predict(*line)
    assert summary["quantization"]["name"] == "Q4_K_M" and summary["fits"] and summary["baseline_tps"] > 10
    assert "as Q4_K_M. It fits" in summary["verdict"][0] and "Get the model as Q4_K_M" in summary["advice"][0]
    assert not predict(*line, "predict.bits=Q5_K_M")["fits"]


@pytest.mark.slow
def test_the_type_follows_the_memory(predict, tmp_path):
    def chosen(*options):
        summary = predict("task=predict", *options)
        return summary["quantization"]["name"], summary["fits"]

    card = "target=qwen3_8b", "hardware=rtx_4090"
    assert chosen(*card) == ("BF16", True) and chosen(*card, "hardware.memory_gib=16")[0] not in ("BF16", "IQ2_XXS")
    assert chosen(*card, "hardware.memory_gib=16", "hardware.host_gib=99") == chosen(*card, "hardware.memory_gib=16")
    assert chosen(*card, "hardware.memory_gib=16", "target.quant=none") == ("BF16", False)
    assert chosen("target=smollm2", "hardware=h200") == ("Q8_0", True)  # as a run loads it
    glm = "target=glm_5_2", "hardware=rtx_pro_6000"
    assert chosen(*glm) == ("IQ2_XXS", False) and chosen(*glm, "hardware.host_gib=2000") == ("Q4_K_M", True)
    fp8 = presets()["qwen3_8b"].config | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(fp8))
    assert chosen("target.path=config.json", "hardware=rtx_4090", "hardware.memory_gib=8") == (None, False)


@pytest.mark.slow
def test_types_by_name(cli, predict):
    # From ggml's blocks: Q8_0 has 34 bytes for 32 weights, Q2_K 84 for 256, and IQ2_XXS 66.
    for name, bits in {"q8_0": 8.5, "Q2_K": 2.625, "IQ2_XXS": 2.0625, "FP8": 8, "bf16": 16, "4.5": 4.5}.items():
        assert bits_named("predict.expert_bits", name, whole_file=False) == bits
    line = "task=predict", "target=qwen3_8b", "hardware=h200"
    assert predict(*line, "predict.bits=q4_k_m")["sizes"]["bytes"] == pytest.approx(5.03e9, rel=0.01)  # Qwen's file
    assert "Did you mean 'Q4_K_M'?" in cli(*line, "predict.bits=Q4KM")
    for wrong in ("0", "nan", "'64'", "''", "true", "[4]"):
        assert "predict.bits" in cli(*line, f"predict.bits={wrong}")


@pytest.mark.slow
def test_it_ends_with_a_command_that_runs(cli, predict, llama, capsys):
    line = "task=predict", f"target.path={llama}", "hardware=h200", "predict.workload=editing", "predict.bits=Q8_0"
    words = shlex.split(predict(*line)["command"])
    assert words == ["python", "-m", "spec.run", f"target.path={llama}", "target.quant=q8_0", "drafter=ngram"]
    assert capsys.readouterr().out.splitlines()[-1].split()[:4] == ["python", "-m", "spec.run", "task=tune"]
    assert cli(*words[3:], "prompt=Hi", "max_new_tokens=2", "out=ran") is None


@pytest.mark.slow
def test_what_it_tells_users_of_other_engines(predict):
    line = "task=predict", "target=qwen3_8b", "hardware.engine=llama.cpp"
    fast = predict(*line, "hardware=rtx_4090", "predict.workload=code")
    flags = f"--spec-type draft-dspark -md DRAFTER.gguf --spec-draft-n-max {fast['k']}"
    assert fast["command"] == f"llama-server -m MODEL.gguf {flags}" and "dspark_qwen3_8b" in fast["advice"][1]
    slow = predict(*line, "hardware=cpu_desktop", "predict.bits=Q2_K", "predict.workload=chat")
    assert slow["command"] == "llama-server -m MODEL.gguf" and "Leave speculation off:" in slow["advice"]
    edit = predict("task=predict", f"target.path={tiny()}", "hardware=m4", *line[2:], "predict.workload=editing")
    assert "ngram-simple" in edit["command"] and int(edit["command"].split()[-1]) >= 12  # or it would never draft
    assert predict("task=predict", "target=qwen3_8b", "hardware=m4")["command"] is None
    ranks = predict(*GLM, "split=heads")["command"]
    assert "--local-addr 127.0.0.1 --nproc-per-node=2 -m spec.run split=heads target.path=MODEL.gguf" in ranks


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["cpu_desktop", "rtx_4090", "dgx_spark", "m4_max"])
def test_llama_cpp_keeps_its_machines_processor(predict, hardware):
    line = "task=predict", "target=qwen3_8b", "predict.bits=Q4_K_M", f"hardware={hardware}"
    usual, llama = predict(*line), predict(*line, "hardware.engine=llama.cpp")
    extra = [summary["by_k"][6]["verify_steps"] - 1 for summary in (usual, llama)]
    assert extra[1] == extra[0] if hardware == "m4_max" else extra[1] > 1.5 * extra[0]
    assert {"cpu": "llama.cpp on a CPU", "m4_": "llama.cpp on Metal"}.get(hardware[:3], "on a GPU") in str(llama)


@pytest.mark.parametrize(
    "name, bits, tps, four, eight",  # measured by task=peer on two Zen 5 cores; the model was fitted to them
    [
        ("smollm2_1_7b", 4.89, 36.5, 2.53, 4.21),
        ("smollm2_1_7b", 8.5, 20.3, 2.83, 3.64),
        ("granite_moe", 4.89, 86.5, 3.16, 5.07),
    ],
)
def test_llama_cpp_on_a_cpu_is_near_its_timings(name, bits, tps, four, eight):
    target = from_config(Config(presets()[name].config, Path(name))).with_bits(bits)
    zen5 = Hardware(bandwidth_gbs=80, tflops=1.8, engine="llama.cpp")
    forecast = Forecast(Passes(target, zen5, Routing(target.experts, target.top_k), context=50), DrafterSizes())
    modelled = forecast.plain_tps, forecast.verify(3) / forecast.step, forecast.verify(7) / forecast.step
    assert modelled == pytest.approx((tps, four, eight), rel=0.3)


@pytest.mark.slow
def test_llama_cpp_on_a_gpu_is_near_its_published_rows():
    rows = [row for row in read_rows(shared("reference/published-speedups.csv")) if row.source == "llama.cpp-27804"]
    assert len(rows) == 5
    for row in rows:
        machine = row.forecast.machine
        llama = replace(row.forecast, machine=replace(machine, hardware=replace(machine.hardware, engine="llama.cpp")))
        assert row.length / llama.round(row.k) == pytest.approx(row.speedup, rel=0.1)
        assert row.length / row.forecast.round(row.k) > 1.2 * row.speedup


def test_a_dense_file_is_forecast_as_its_folder_is(predict, llama, tmp_path):
    as_gguf(AutoModelForCausalLM.from_pretrained(llama), tmp_path / "m.gguf")
    file, folder = (
        predict("task=predict", "hardware=h200", f"target.path={path}", *bits)
        for path, bits in (("m.gguf", []), (llama, ["predict.bits=32"]))
    )
    assert file["step_bytes"] == pytest.approx(folder["step_bytes"], rel=0.01)


def test_a_round_moves_a_state_three_times_and_logs_each_row(predict):
    summary = predict("task=predict", "target=qwen3_8_27b", "hardware=h200", "predict.requests=2", "predict.context=2")
    state, logged = 48 * (48 * 128 * 128 + 3 * 10240) * 4, 48 * (10240 + 2 * 48) * 4
    weights, cache = summary["sizes"]["bytes"] - 2 * 248320 * 5120, 2 * 16 * 2 * 4 * 256 * 2
    moved = [summary["step_bytes"], *(row["verify_bytes"] for row in summary["by_k"])]
    assert moved == pytest.approx(
        [weights + 2 * (cache + 3 * state + 2 * rows * logged) for rows in range(1, 9)], abs=1
    )


@pytest.mark.parametrize(
    "name, gpus", [("qwen3_8_27b", 2), ("gemma4_e4b", 2), ("gemma4_31b", 1), slow("glm_5_3_flash", 4)]
)
def test_a_forecast_keeps_what_the_plan_does(name, gpus):
    resolved, hardware = resolve(TargetSettings(name, presets()[name]), planned=True), hardware_named("h200", gpus)
    sizes, options = from_config(resolved.checkpoint.config), EngineOptions(32768, 4)
    placers = placer_for(sizes, DrafterSizes(), 32768, 1), MemoryEstimate(resolved.repacked(False))
    forecast, planned = (placer.plan(options, hardware) for placer in placers)
    assert forecast.prefill_chunk == planned.prefill_chunk
    for part in ("target weights", "target cache", "recurrent states", "round log", "recent rows"):
        ours, theirs = (sum(device.needs.get(part, 0) for device in plan.devices) for plan in (forecast, planned))
        assert ours == pytest.approx(theirs, rel=0.02, abs=2e7 * (name == "glm_5_3_flash")), part


def test_a_file_gets_its_own_releases_drafter(predict, tmp_path):
    def forecast(folder):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(json.dumps(presets()["qwen3_8_27b"].config))
        return predict("task=predict", f"target.path={folder}/config.json", "hardware=h200")

    assert "Drafter: DFlash2, 5 layers" in str(forecast("Qwen3.8-27B")["assumptions"])
    assert "Drafter: DFlash, 6 layers" in str(forecast("Qwen3.5-27B")["assumptions"])
    unnamed = forecast("model")
    assert "no name tells" in unnamed["warnings"][0] and "best choice is drafter=mtp" in str(unnamed["verdict"])


def test_routing_is_orderly():
    rng = random.Random(0)
    for _ in range(100):
        routing = Routing(experts := rng.randint(2, 400), top_k := rng.randint(1, min(experts, 12)))
        counts = [routing.distinct(width) for width in range(1, 17)]
        assert counts[0] == pytest.approx(top_k) and counts == sorted(counts)
        assert counts[7] <= experts * (1 - (1 - top_k / experts) ** 8) == pytest.approx(routing.distinct(1, 8))
        misses = [routing.missed(1, 1, cached / 10) for cached in range(11)]
        assert misses[0] == pytest.approx(top_k) and misses[-1] == 0 and max(misses) == misses[0]


@pytest.mark.slow
def test_data_parallel_attention(cli, predict):
    eight = "task=predict", "target=glm_5_2", "predict.bits=8", "hardware=h200", "hardware.count=8"
    assert 40 <= predict(*eight, "split=experts")["baseline_tps"] <= 60  # PegaInfer measured 40 to 54
    assert "no routed experts" in cli(*eight, "target=qwen3_8b", "split=experts")
    assert "for task=predict" in cli("split=experts")


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("stride", [4, slow(1)])
def test_presets_and_drafters_give_an_orderly_answer(predict, stride):
    rng = random.Random(0)
    for file in sorted((conf_folder() / "hardware").glob("*.yaml"))[::stride]:
        if file.stem == "local":
            continue
        choices = f"target={rng.choice(list(presets()))}", f"drafter={rng.choice(['dspark', 'mtp', 'ngram'])}"
        asked = "predict.bits=2.5", "hardware.disk_gbs=5", f"predict.requests={rng.choice([1, 32])}"
        summary = predict("task=predict", f"hardware={file.stem}", *choices, *asked)
        rounds = [row["round_steps"] for row in summary["by_k"]]
        assert rounds == sorted(rounds) and 1 <= rounds[0] < 10
        assert summary["speedup"] <= summary["accepted_length"] and not re.search(r" 0(\.0+)?( t/s|x)", str(summary))


def test_own_numbers_and_this_machine(predict, monkeypatch):
    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 24)
    monkeypatch.setattr("experiments.forecast.local.PROBES", 2)
    slow, fast = (
        predict("task=predict", "target=qwen3_8b", f"hardware.bandwidth_gbs={speed}", "hardware.tflops=50")
        for speed in (50, 100)
    )
    assert fast["baseline_tps"] == pytest.approx(2 * slow["baseline_tps"], rel=0.01)
    here = predict("task=predict")
    assert "(measured)" in here["assumptions"][1] and any("outside the checked range" in w for w in here["warnings"])


@pytest.mark.slow
def test_it_sizes_what_a_run_would_load(predict):
    def said(*options):
        return "\n".join(predict(*options)["assumptions"])

    assert said(*GLM) == said(*GLM, "drafter.quant=q8_0") != said(*GLM, "drafter.quant=none")
    assert "Drafter: a pass for each draft" in said("task=predict", "target=smollm2_1_7b", "hardware=h200")
    small = "task=predict", "target=smollm2", "hardware=h200"
    wide, narrow = (predict(*small, f"cache.dtype={dtype}", "predict.context=1000") for dtype in ("f32", "f16"))
    assert wide["step_bytes"] - narrow["step_bytes"] == pytest.approx(1000 * 30 * 2 * 3 * 64 * 2, rel=0.01)


@pytest.mark.slow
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
