"""These functions turn the workloads' timings into ratios, in which higher is better for us."""

from statistics import median
from typing import Any

from benchmarks.speed.measuring import Side, spread

# Each ratio names its workload, our side, and the baselines, of which the fastest counts.
_RATIOS = {
    "rl_step_vs_lockstep": ("rl_step", "ours", ["lockstep"]),
    "rl_step_vs_lockstep_zero_latency": ("rl_step", "ours_zero_latency", ["lockstep"]),
    **{
        f"{workload}_vs_{baseline}": (workload, "ours", [baseline])
        for baseline in ("generate", "continuous_batching")
        for workload in ("equal", "mixed", "single")
    },
    "latent_vs_text_step": ("latent_step", "latent", ["text"]),
    "sft_vs_trl": ("sft", "ours", ["trl_grouped", "trl_unpadded"]),
    "rl_update_vs_one_by_one": ("rl_update", "ours", ["one_by_one"]),
    **{
        f"{job}_vs_transformers": ("interfaces", job, [f"{job}_transformers"])
        for job in (f"{name}_{size}" for name in ("ask", "eval", "serve", "agent") for size in ("small", "large"))
    },
}


def summarise(results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`results` holds each workload's `machine` and `sides`, and gains the sides' shares of the machine's limits."""
    spreads = {}
    for name, (workload, ours, baselines) in _RATIOS.items():
        if workload in results:
            sides = {key: Side(**values) for key, values in results[workload]["sides"].items()}
            best = min((sides[key] for key in baselines), key=lambda side: median(side.seconds))
            # The lockstep loop does nothing else while it waits, so its time without latency is what remains.
            waited = best.waited if name.endswith("zero_latency") else [0.0] * len(best.seconds)
            runs = zip(best.seconds, waited, sides[ours].seconds, strict=True)
            spreads[name] = spread([(theirs - wait) / own for theirs, wait, own in runs])
    shares = {
        workload: _shares(Side(**result["sides"]["ours"]), result["machine"])
        for workload, result in results.items()
        if result["sides"].get("ours", {}).get("gflop")
    }
    ratios = {name: ratio["median"] for name, ratio in spreads.items()}
    return {"format_version": 1, "ratios": ratios, "spreads": spreads, "shares_of_limit": shares, "workloads": results}


def _shares(side: Side, machine: dict[str, Any]) -> dict[str, float]:
    assert side.gflop and side.gigabytes
    seconds = median(side.seconds)
    return {
        "matmul": side.gflop / seconds / machine["gflops"],
        "bandwidth": side.gigabytes / seconds / machine["gigabytes_per_second"],
    }
