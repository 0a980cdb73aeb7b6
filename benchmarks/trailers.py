"""JPEG files with something after their end marker, or with none, beside the same files without."""

import functools

from benchmarks import ours
from benchmarks.endings import ENDINGS
from benchmarks.report import Cell, Run, Table, show_progress
from benchmarks.timing import in_turns
from benchmarks.workloads import TRAILER_SOURCES

_CALLERS = 2  # so that time spent under the GIL shows
_ROUNDS = 4


def beside_plain_files(run: Run) -> list[Table]:
    trials = ours.trials(run.batches(), run)
    rows: dict[str, dict[str, Cell]] = {}
    with ours.opened(run.on_gpu, decoder_threads=ours.many_threads()) as letterbox:
        for source in TRAILER_SOURCES:
            names = [source, *(f"{kind}-{source}" for kind in ENDINGS)]
            steps = {name: functools.partial(letterbox, trials[name].files) for name in names}
            rates = in_turns(steps, _CALLERS, run.window_s, _ROUNDS)
            for name in names:
                rows[name] = {
                    "Images per second": run.batch * rates[name],
                    "Times the plain file": rates[name] / rates[source],
                    "Decoders": ours.check(letterbox, trials[name]),
                }
                show_progress(name, rows[name])
    return [Table(f"Endings of JPEG files, at batch {run.batch} from {_CALLERS} threads", rows)]
