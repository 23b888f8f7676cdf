"""task=plan: what the models will take on each device, and whether they fit."""

from dataclasses import asdict

from spec.cli.settings import Settings
from spec.engine.options import EngineOptions
from spec.loading.load import stored_kinds
from spec.loading.memory import MemoryEstimate, advice
from spec.loading.plan import Plan
from spec.loading.repacking import repacked_for
from spec.results import folder as results
from spec.tasks.common import out_folder, resolve_settings, say
from target.base.constants import CACHE_BYTES
from target.checkpoint.outline import Outline
from target.machine.placement import amount
from target.parallel.group import ProcessGroup

OUTLINE_NOTE = "The weights are not on this machine, so their sizes and types are worked out from the config."
GPUS_NOTE = "This is arithmetic on the headers. No GPU has confirmed it."


def run(settings: Settings, group: ProcessGroup | None) -> None:
    out, hardware = out_folder(settings), settings.hardware
    results.check_unused(out)
    options = EngineOptions(settings.context, settings.plan.requests, settings.prefill_chunk)
    resolved = resolve_settings(settings).under(settings.policy.build())
    if resolved.drafter and not resolved.drafter.fetch:
        settings.policy.build().check(resolved.drafter)
    estimate = repacked_for(MemoryEstimate(resolved), options, hardware)
    plan = estimate.place(options, hardware, settings.machine())
    remedies = [] if plan.fits else estimate.remedies(options, hardware)
    results.claim(out, asdict(settings))
    figures = {
        "kind": "modelled",
        "fits": plan.fits,
        "shortfall_bytes": plan.shortfall + plan.host_shortfall,
        "remedies": remedies,
        "context": plan.context,
        "memory_bytes": hardware.memory,
        "reserve_bytes": hardware.reserve,
        "host_bytes": plan.host,
        "disk_bytes": plan.disk,
        "offload": {"experts": plan.offload.experts, "layers": plan.offload.layers, "cache_bytes": plan.offload.cache},
        "devices": [{"layers": list(device.layers), "bytes": device.needs} for device in plan.devices],
    }
    results.write_summary(out, asdict(settings), figures)

    stored = f"{estimate.weights[-1] / 1e9:,.1f} GB once loaded, stored as {stored_kinds(resolved)}"
    say(f"Target: {resolved.label}, {resolved.architecture.depth} layers, {stored}")
    say(f"Drafter: {resolved.drafter.label if resolved.drafter else 'none'}")
    say(f"Caches: {options.batch_size} x {plan.context:,} tokens, in {8 * CACHE_BYTES[resolved.packing.cache]} bits\n")
    say("\n".join([*table(plan), "", plan.verdict(), *plan.elsewhere()]))
    if not plan.fits:
        say(advice(remedies))
    if isinstance(resolved.checkpoint, Outline):
        say(OUTLINE_NOTE)
    for note in resolved.architecture.caveats() + ([GPUS_NOTE] if hardware.card else []):
        say(note)


def table(plan: Plan) -> list[str]:
    devices, hardware = plan.devices, plan.hardware
    rows = {
        "": [f"GPU {n}" if hardware.card else "memory" for n in range(len(devices))],
        "layers": [f"{device.layers[0]}-{device.layers[-1]}" if device.layers else "none" for device in devices],
        **{part: [amount(device.needs[part]) for device in devices] for part in devices[0].needs},
        "total": [amount(device.total) for device in devices],
        "kept back": [amount(hardware.reserve)] * len(devices),
        "capacity": [amount(hardware.memory)] * len(devices),
    }
    return [f"{name:<16}" + "".join(f"{cell:>13}" for cell in cells) for name, cells in rows.items()]
