"""`vkinfer bench`'s results in each of its formats. JSON and CSV use llama-bench's names."""

import csv
import io
import json
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any

from vkinfer.cli.tables import Rows, markdown_table, plain_table

if TYPE_CHECKING:
    from vkinfer.measure.bench import Test
    from vkinfer.measure.trial import KernelTime
    from vkinfer.ops.expert_cache import Traffic

Record = dict[str, Any]


class Output(StrEnum):
    TABLE = auto()
    JSON = auto()
    CSV = auto()
    MD = auto()


@dataclass(frozen=True)
class Result:
    test: "Test"
    speeds: list[float]
    """Tokens a second, in each repetition."""
    kernels: list["KernelTime"]
    """Empty without `--profile`."""
    traffic: "Traffic | None" = None
    """The expert cache's, in all the repetitions, if the model has one."""


def label(test: "Test") -> str:
    name = f"pp{test.prompt}" if test.prompt else f"tg{test.generated}"
    name += f" × {test.parallel}" if test.parallel > 1 else ""
    return f"{name} @ d{test.depth}" if test.depth else name


def report(results: list[Result], setting: Record, output: Output) -> str:
    """`setting` is what all the tests share, such as the model and the device."""
    records = [setting | _record(result) for result in results]
    if output == Output.JSON:
        return json.dumps(records, indent=2) + "\n"
    if output == Output.CSV:
        return _csv(records)

    table = markdown_table if output == Output.MD else plain_table
    cached = ["expert hits", "MiB/token over the bus"] if results[0].traffic else []
    speeds, profiles = [[*setting, "test", "tokens/s", *cached]], []
    for result, record in zip(results, records, strict=True):
        speeds.append([*setting.values(), label(result.test), f"{record['avg_ts']:.2f} ± {record['stddev_ts']:.2f}"])
        if cached:
            speeds[-1] += [f"{record['expert_hit_rate']:.1%}", f"{record['bus_bytes_per_token'] / 2**20:.1f}"]
        if result.kernels:
            profiles.append(table(_profile_rows(label(result.test), result.kernels), "<>>>>>"))
    return "\n".join([table(speeds, "<" * len(setting) + "<>" + ">" * len(cached)), *profiles])


def _record(result: Result) -> Record:
    from statistics import fmean, stdev

    record = {
        "n_prompt": result.test.prompt,
        "n_gen": result.test.generated,
        "n_depth": result.test.depth,
        "n_parallel": result.test.parallel,
        "avg_ts": fmean(result.speeds),
        "stddev_ts": stdev(result.speeds) if len(result.speeds) > 1 else 0.0,
        "samples_ts": result.speeds,
    }
    if result.traffic:
        record["expert_hit_rate"] = result.traffic.hit_rate
        record["bus_bytes_per_token"] = result.traffic.bytes / (result.test.rows * len(result.speeds))
    return record | {"profile": _profile(result.kernels)} if result.kernels else record


def _profile(kernels: list["KernelTime"]) -> list[Record]:
    total = sum(kernel.seconds for kernel in kernels)
    return [
        {
            "kernel": kernel.name,
            "calls": kernel.calls,
            "seconds": kernel.seconds,
            "share": kernel.seconds / total if total else 0.0,
            "gb_per_second": kernel.bytes / kernel.seconds / 1e9 if kernel.seconds else 0.0,
            "tflops": kernel.flops / kernel.seconds / 1e12 if kernel.seconds else 0.0,
        }
        for kernel in kernels
    ]


def _profile_rows(test: str, kernels: list["KernelTime"]) -> Rows:
    from vkinfer.measure.trial import KernelTime

    columns = zip(*((kernel.calls, kernel.seconds, kernel.bytes, kernel.flops) for kernel in kernels), strict=True)
    whole = KernelTime("whole step", *map(sum, columns))
    rows = [[f"one step of {test}", "calls", "ms", "share", "GB/s", "TFLOPS"]]
    for record in _profile(kernels) + _profile([whole]):
        name, calls, seconds, share, bandwidth, tflops = record.values()
        rows.append([name, str(calls), f"{seconds * 1e3:.3f}", f"{share:.1%}", f"{bandwidth:.1f}", f"{tflops:.3f}"])
    return rows


def _csv(records: list[Record]) -> str:
    """A row for each test, or with a profile for each kernel of each test."""
    rows = [record | kernel for record in records for kernel in record.get("profile", [{}])]
    columns = [key for key, value in rows[0].items() if not isinstance(value, list)]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
