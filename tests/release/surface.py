"""The public surface of the installed package, as a user can observe it.

Each function in PARTS returns one part of surface.json. `python -m tests.release.surface FILE`
records them all in FILE, which must already list the values to try for each setting.
"""

import contextlib
import dataclasses
import importlib.metadata
import inspect
import io
import json
import os
import re
import sys
import tarfile
import tempfile
import textwrap
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import urllib3
from google.protobuf import text_format
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig
from tritonclient.utils import InferenceServerException

import letterbox_client
import triton_letterbox
from tests.release.stored import copy_model
from tests.support import bad_files, encode
from tests.support.served.detectors import add_detector, with_rectangle
from tests.support.served.harness import APIS, command, serving

_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__len__")
_INSTANCE_LABELS = ("model", "version", "instance", "device", "pid")
_GOOD, _BAD = with_rectangle((320, 200), [40, 40, 120, 160])[0], b"not an image"


def _form(value):
    """Describe a value by its types, keys and shapes."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _form(each) for key, each in value.items()}
    if isinstance(value, list):
        return {f"[{index}]": _form(each) for index, each in enumerate(value)}
    return "Path" if isinstance(value, Path) else type(value).__name__


def _signature(function):
    every = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name if p in named else "*" for p in every if p.kind <= p.VAR_POSITIONAL],
        "keywords": [p.name for p in named if p.kind != p.POSITIONAL_ONLY],
        "required": [p.name for p in named if p.default is p.empty],
        "defaults": {p.name: repr(p.default) for p in named if p.default is not p.empty},
    }


def _definition(thing):
    if not inspect.isclass(thing):
        return _signature(thing) if callable(thing) else {}
    found = _signature(thing.__init__) if inspect.isfunction(thing.__init__) else {}
    found["bases"] = [base.__name__ for base in thing.__mro__ if base.__module__ == "builtins"]
    for name, method in inspect.getmembers(thing, inspect.isfunction):
        if name in _PROTOCOLS or not name.startswith("_"):
            found[f".{name}"] = {} if name == "__exit__" else _signature(method)
    return found


def python(_record, _folder):
    found = {}
    for package in triton_letterbox, letterbox_client:
        names = found[package.__name__] = {}
        for name in package.__all__:
            thing = getattr(package, name)
            is_shared = package is letterbox_client and thing is getattr(triton_letterbox, name, 0)
            names[name] = f"triton_letterbox.{name}" if is_shared else _definition(thing)
    return found | {"__version__": _form(triton_letterbox.__version__)}


def _quick_command(*arguments):
    """Run the installed command in this process, and return its exit status and its output."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="triton-letterbox")
    with (
        mock.patch.object(sys, "argv", [script.name, *map(str, arguments)]),
        mock.patch.dict(os.environ, COLUMNS="100000"),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            status = script.load()()
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def _help(*words):
    """Read the usage line, and each spelling of each option, from `--help`."""
    text, options = _quick_command(*words, "--help")[1], {}
    for entry in re.findall(r"^  (--?\w.*)", re.sub(r"\n {3,}", "  ", text), re.M):
        spellings, _, meaning = entry.partition("  ")
        facts = {"takes_value": " " in spellings.split(", ")[0]}
        if choices := re.search(r"{(.*?)}", spellings):
            facts["choices"] = choices[1].split(",")
        # A default of several words is prose, which may be reworded.
        if default := re.search(r"\(default: ([^\s()]+)\)", meaning):
            facts["default"] = default[1]
        options |= {spelling.split()[0]: facts for spelling in spellings.split(", ")}
    return text.partition("\n")[0], options


def _spellings(setting):
    return {f"--{setting}", f"--{setting.replace('_', '-')}"}


def commands(record, _folder):
    found = {"options": [*_help()[1]]}
    of_settings = {option for name in record["settings"] for option in _spellings(name)}
    for name in re.findall(r"^    (\w[\w-]*)  ", _quick_command("--help")[1], re.M):
        usage, options = _help(name)
        # What is left without the optional options is the required ones and the positionals.
        usage = re.sub(r"\[--?\w(?:[^][]|\[[^]]*])*]", "", usage.split(maxsplit=3)[3])
        positional = re.findall(r"\[.*?]|\S+", re.sub(r"--\w\S* \S+", "", usage))
        # What follows "--" is known by that mark, so no new argument before it can take its place.
        positional.sort(key=lambda each: not each.startswith("[-- "))
        found[name] = {
            "positional": positional,
            "required": [*re.findall(r"--\w\S*", usage), *(p for p in positional if p[0] != "[")],
            "options": {
                k: v for k, v in options.items() if k not in {"-h", "--help", *of_settings}
            },
            "settings": [each for each in record["settings"] if _spellings(each) <= options.keys()],
        }
    return found


def _letterbox_takes(name, value):
    try:
        triton_letterbox.Letterbox(**{"device": "cpu", name: value}).close()
    except ValueError:
        return False
    except RuntimeError:
        pass  # The value is understood, but this machine cannot run it.
    return True


def _is_of_detect(name):
    """`Letterbox` refuses a setting that only `detect` has, and says so."""
    with pytest.raises(ValueError) as refusal:
        triton_letterbox.Letterbox(**{name: None, "no_such_setting": None})
    return "--detector" in str(refusal.value)


def settings(record, folder):
    """Try each recorded value as an option of `init`, and as an argument of `Letterbox`."""
    options, found = _help("init")[1], {}
    for name, recorded in record["settings"].items():
        is_of_detect = _is_of_detect(name)
        facts = found[name] = {"accepts": []}
        if default := options.get(f"--{name}", {}).get("default"):
            facts |= {"order": default.split(",")} if name == "decoders" else {"default": default}
        for number, value in enumerate(recorded["accepts"]):
            models = folder / f"{name}-{number}"
            if is_of_detect:
                add_detector(models)
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            words = [*["--detector=finder"] * is_of_detect, f"--{name}={text}"]
            if _quick_command("init", models, *words)[0] == 0 and (
                is_of_detect or _letterbox_takes(name, value)
            ):
                facts["accepts"].append(value)
    return found


def presets(record, _folder):
    """The pictures tell the roundings apart, and the last is small and stored on its side."""
    sizes = (98, 147), (96, 27), (81, 20), (736, 69), (154, 20), (21, 30)
    ramps = (np.arange(w * h * 3).reshape(h, w, 3) * 7 % 251 for w, h in sizes)
    *upright, turned = (ramp.astype(np.uint8) for ramp in ramps)
    files = [*(encode(each, "BMP") for each in upright), encode(turned, "PNG", 6), _BAD]
    found = {}
    for name in record["settings"]["preset"]["accepts"]:
        small = {"width": 80, "height": 80, "device": "cpu", "decoder_threads": 1}
        with triton_letterbox.Letterbox(preset=name, **small) as letterbox:
            batch = letterbox(files)
        found[name] = {
            f"crc32 of {field}": zlib.crc32(getattr(batch, field).tobytes())
            for field in ("images", "shift", "scale", "source_size")
        }
    return found


def init(_record, folder):
    """These are the models and tensors of a repository that is written today."""
    found = {}
    for line in (
        "init",
        "init --preset dali",
        "init --dtype fp16 --width 320 --height 256 --name other",
        "init --dtype uint8 --stride 32",
        "init --detector finder",
        "init --detector finder --detector-format raw",
        "init --detector finder --ensemble --on-error mark",
    ):
        add_detector(models := folder / str(len(found)))
        _quick_command(*line.split(), models)
        written = found[line] = {}
        for path in sorted({*models.glob("*/config.pbtxt")} - {models / "finder/config.pbtxt"}):
            config = text_format.Parse(path.read_text(), ModelConfig())
            written[path.parent.name] = {"max_batch_size": config.max_batch_size} | {
                f"{side} {each.name}": f"{DataType.Name(each.data_type)} {each.dims}"
                for side in ("input", "output")
                for each in getattr(config, side)
            }
    return found


def _write_models(models):
    """Between them they declare every optional tensor, and can fail in every way."""
    picture, tensor = ("UINT8", [640, 640, 3]), ("FP32", [3, 640, 640])
    optional = [("preview", *picture), ("letterboxed_image", *picture)]
    optional += [("detector_input_letterboxed_image", *tensor), ("scale_ratio", "FP32", [1])]
    copy_model("plain/letterbox", models / "letterbox", outputs=optional, host_memory_mb=64)
    as_string = [
        ('"image_bytes" data_type: TYPE_UINT8', '"file" data_type: TYPE_STRING'),
        ("[ -1 ] allow_ragged_batch: true", "[ 1 ]"),
    ]
    hurried = {"decode_timeout_s": 0.001, "on_error": "mark"}
    copy_model("plain/letterbox", models / "hurried", as_string, **hurried)
    facts = [("shift", "FP32", [2]), ("scale", "FP32", [2]), ("source_size", "INT32", [2])]
    copy_model("detector/detect", models / "detect", outputs=facts)
    add_detector(models)


def _tensors(triton, model):
    outputs = triton.call([_GOOD], model=model).get_response().outputs
    return {"order": [o.name for o in outputs]} | {
        o.name: f"{o.datatype} {o.shape}" for o in outputs
    }


def _kill_workers(triton):
    for instance in triton.instances():
        with contextlib.suppress(psutil.NoSuchProcess):
            for worker in instance.children():
                worker.kill()


def _while_workers_die(triton):
    _kill_workers(triton)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(triton.infer, [_GOOD], on_error="mark")
        while not wait([answer], 0.01).done:
            _kill_workers(triton)
        return answer.result()


def _statuses(triton, huge):
    """This leaves the model `letterbox` unable to decode for a while."""
    files = [_GOOD, huge, *(file for file, _ in bad_files().values())]
    batches = [
        triton.infer(files, outputs=["status", "info"], on_error="mark"),
        triton.infer(np.array([[huge]], object), model="hurried", name="file"),
        _while_workers_die(triton),
    ]
    pairs = (
        (info["code"] or "good", int(status))
        for batch in batches
        for info, (status,) in zip(batch.info, batch.status, strict=True)
    )
    return dict(sorted(pairs, key=lambda pair: pair[1]))


def _requests(triton, huge):
    def outcome(file, scheme, **named):
        try:
            triton.call([file], scheme, **named)
        except InferenceServerException as error:
            return error.status()
        return "answered"

    cases = {
        "on_error=mark": (_BAD, {"on_error": "mark"}),
        "on_error=mark without status": (_BAD, {"on_error": "mark", "outputs": ["shift"]}),
        "on_error=fail, the sender's fault": (_BAD, {"on_error": "fail"}),
        "on_error=fail, the server's fault": (huge, {"on_error": "fail"}),
    }
    return {
        case: {scheme: outcome(file, scheme, **named) for scheme in APIS}
        for case, (file, named) in cases.items()
    }


def _info(triton):
    names = "JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"
    files = [encode(np.zeros((16, 16, 3), np.uint8), name) for name in names]
    *good, bad = triton.infer([*files, _BAD], outputs=["status", "info"], on_error="mark").info
    return {"good": good[0], "bad": _form(bad), "formats": [info["format"] for info in good]}


def _results(url, shard):
    with (
        letterbox_client.Client(url) as client,
        triton_letterbox.Letterbox(device="cpu") as letterbox,
    ):
        batch = letterbox([_GOOD, _BAD])
        ((records, streamed),) = client.stream(letterbox_client.read_records(shard))
        ((_, found),) = client.detect_stream([_GOOD, _BAD])
    return {
        "Letterbox": _form(batch),
        "Client.stream": _form(streamed),
        "Client.detect_stream": _form(found),
        "Record": _form(records[0]),
        "ImageError": {name: _form(getattr(batch.errors[1], name)) for name in ("code", "message")},
        "boxes_to_source": _form(batch.boxes_to_source(0, [[0, 0, 9, 9]])),
        "points_to_source": _form(batch.points_to_source(0, [[9, 9]])),
    }


def _run(url, model, folder):
    out = folder / model
    words = "a.jpg", "shard.tar", "--url", url, "--model", model, "--out", out
    found = {"exit status": command("run", *words, cwd=folder).returncode}
    lines = [*map(json.loads, (out / "results.jsonl").read_text().splitlines())]
    found |= zip(("a file", "a record", "a bad record"), map(_form, lines), strict=True)
    if tensor := lines[0].get("tensor"):
        found[tensor] = _form(np.load(out / tensor))
    with Image.open(out / lines[0]["preview"]) as preview:
        return found | {lines[0]["preview"]: f"{preview.format} {preview.mode} {preview.size}"}


def _metrics(triton):
    address, found = triton.address, {}
    with urllib3.HTTPConnectionPool(address.host, address.metrics_port) as http:
        text = http.request("GET", "/metrics").data.decode()
    for family in text_string_to_metric_families(text):
        samples = [each for each in family.samples if each.name.startswith("letterbox_")]
        if samples:
            labels = sorted(set.intersection(*(set(each.labels) for each in samples)))
            found[samples[0].name] = {"kind": family.type, "labels": labels} | {
                f"values of {label}": sorted({each.labels[label] for each in samples})
                for label in labels
                if label not in _INSTANCE_LABELS
            }
    return dict(sorted(found.items()))


def served(_record, folder):
    """One server shows all of these. The metrics come last, when every series has been used."""
    _write_models(folder / "models")
    with tarfile.open(folder / "shard.tar", "w") as shard:
        for name, file in ("a.jpg", _GOOD), ("b.jpg", _BAD):
            (folder / name).write_bytes(file)
            shard.add(folder / name, name)
    # This is too large for the memory of `letterbox`, and too slow for the time of `hurried`.
    huge = encode(Image.new("CMYK", (5000, 5000)), progressive=True)  # no GPU decodes CMYK
    with serving(folder / "models") as triton:
        url = triton.address.url("grpc")
        scan = command("scan", "shard.tar", "--json", "--url", url, cwd=folder)
        return {
            "tensors": {model: _tensors(triton, model) for model in ("letterbox", "detect")},
            "info": _info(triton),
            "requests": _requests(triton, huge),
            "results": _results(url, folder / "shard.tar"),
            "run": _run(url, "letterbox", folder),
            "run --model detect": _run(url, "detect", folder),
            "scan --json": {"exit status": scan.returncode} | _form(json.loads(scan.stdout)),
            "status": _statuses(triton, huge),
            "metrics": _metrics(triton),
        }


PARTS = {part.__name__: part for part in (python, settings, presets, commands, init, served)}


def _as_json(value, indent="", taken=0):
    """Write each value on one line if it fits."""
    text, inner = json.dumps(value), indent + "  "
    if len(indent) + taken + len(text) < 100 or not isinstance(value, dict | list):
        return text
    if isinstance(value, list):
        margins = {"initial_indent": inner, "subsequent_indent": inner}
        return f"[\n{textwrap.fill(text[1:-1], 100, break_on_hyphens=False, **margins)}\n{indent}]"
    lines = (f'{inner}"{k}": {_as_json(v, inner, len(k) + 4)}' for k, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _record(path):
    record = json.loads(path.read_text())
    for name, part in PARTS.items():
        with tempfile.TemporaryDirectory() as folder:
            record[name] = part(record, Path(folder))
    path.write_text(_as_json({name: record[name] for name in PARTS}) + "\n")


if __name__ == "__main__":
    _record(Path(sys.argv[1]))
