"""`Detector` with a second model on its crops, beside the two networks alone."""

import functools

from benchmarks import detecting, gauges, model
from benchmarks.report import Cell, Rows, Run, Table, add_row, show_progress
from triton_letterbox import Detector
from triton_letterbox.networks.inference import describe
from triton_letterbox.networks.second import describe_second

_BATCHES_IN_A_CALL, _LEAST_BATCHES = 32, 6  # there are fewer with tiles


def beside_the_networks(run: Run) -> list[Table]:
    chosen = {"second_model": run.second_model, "second_preset": "imagenet", "device": run.device}
    chosen |= run.settings
    first = describe(run.models[0], chosen)
    second = describe_second(first.settings).described
    assert second
    networks = [model.network_alone(each, run) for each in (first, second)]
    first_rate, second_rate = (rate() for rate in networks)
    alone = {"The detector alone": {"Images/s": first_rate}}
    alone["The second model alone"] = {"Crops/s": second_rate}
    for label, row in alone.items():
        show_progress(label, row)
    rates: Rows = {}
    counters: Rows = {}

    def measure(detector: Detector, name: str) -> dict[str, Cell]:
        files = run.workloads[name]
        views = detecting.views_of(files, first.settings)
        detect = detecting.at(detector, model.confidence_for(detector, files))
        batches = max(round(_BATCHES_IN_A_CALL / views), _LEAST_BATCHES)
        files = detecting.long_list(files, batches * run.batch)
        found = detecting.checked(detect(files))
        assert found.has_second
        crops = sum(int(each.sum()) for each in found.has_second) / len(files)
        row, counters[name] = detecting.throughput(detect, files, gauges.counters_of(detector), run)
        show_progress(f"{name}, for one image", counters[name])
        share = row["Images/s"] * (views / first_rate + crops / second_rate)
        single = detecting.latency(detect, files, run.window_s)
        return {
            **row,
            "Crops/s": crops * row["Images/s"],
            "Share of the networks alone": share,
            "One image, ms": single["p50"],
        }

    with Detector(run.models[0], **chosen) as detector:
        for name in run.workloads:
            add_row(rates, name, functools.partial(measure, detector, name))
    return [
        Table("A detector and a second model, on one long list", {**rates, **alone}),
        Table("The counters for one image of that list", counters),
    ]
