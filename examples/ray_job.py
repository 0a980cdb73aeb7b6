"""Find objects in a data set with Ray Data, and write the results as Parquet.

    python examples/ray_job.py photos/ --model yolo11n.onnx --out found/

It joins the cluster that RAY_ADDRESS names, or that `ray job submit` sent it to, and otherwise runs
on this machine. Only this script needs the model's files. Every node must reach the inputs and the
output, so on a cluster give URLs such as s3://bucket/found, or paths on a shared disk.
"""

import argparse
from pathlib import Path
from typing import Any

import ray

from triton_letterbox.ray import Detect, read_records, share_model


def detect(records: Any, model: Any, batch_size: int = 1024, calls: int = 2) -> Any:
    """Return the results, from an actor on each GPU, or else from as many as the cores allow."""
    if gpus := int(ray.cluster_resources().get("GPU", 0)):
        # While one call's results are packed and the next is fetched, another keeps the GPU busy.
        actors = ray.data.ActorPoolStrategy(
            size=gpus, max_concurrent_calls_per_actor=calls, enable_true_multi_threading=True
        )
    else:
        actors = ray.data.ActorPoolStrategy(min_size=1)
    return records.map_batches(
        Detect,
        fn_constructor_args=[model],
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=actors,
        num_gpus=min(gpus, 1),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="+", help="images, folders, shards, patterns or URLs")
    parser.add_argument("--model", required=True, help="an ONNX file")
    parser.add_argument("--out", required=True, help="a new folder or URL for the Parquet files")
    parser.add_argument(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="a setting of Detector, as in --set confidence 0.5",
    )
    arguments = parser.parse_args()
    out = arguments.out if "://" in arguments.out else str(Path(arguments.out).absolute())

    ray.init()
    model = share_model(arguments.model, **dict(arguments.set))
    found = detect(read_records(*arguments.inputs), model)
    # Ray would otherwise add to the files of an earlier job, and each image would be there twice.
    found.write_parquet(out, min_rows_per_file=10_000, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
