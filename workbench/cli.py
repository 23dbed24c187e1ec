"""The `workbench` command."""

import importlib.util
import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from enum import IntEnum
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import click
from tqdm import tqdm

import workbench as wb
from workbench.formats.files import MODEL, TRACE, Kind, writable
from workbench.graph.checks import unloaded_weight
from workbench.limits import DEFAULT_LIMITS
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.scanning.junit import JUNIT, write_junit, write_unfinished
from workbench.scanning.samples import sample_paths
from workbench.text import count, printable, quoted
from workbench.trace.summary import passes
from workbench.views.export import PAGE
from workbench.views.jupyter.lab import server_arguments

_PATH = click.Path(path_type=Path)
_SECONDS_BEFORE_A_PROGRESS_BAR = 1


class _Status(IntEnum):
    """The exit statuses, from the best to the worst."""

    OK = 0
    INCONCLUSIVE = 3
    FAULT = 1
    UNUSABLE = 2


class _Outcome(NamedTuple):
    """Of one run or comparison. `report` gives its JSON."""

    status: _Status
    result: Any
    report: Callable[[], dict[str, Any]]


class _Commands(click.Group):
    """Left to themselves, Python and Click exit with 1, which would say that the model has a fault."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except BrokenPipeError:  # Its reader has gone, as after `| head`. Python would try again at the exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except KeyboardInterrupt:
            ctx.exit(130)
        except wb.WorkbenchError as error:
            click.echo(f"Error: {error}", err=True)
        except Exception:
            click.echo(traceback.format_exc(), err=True, nl=False)
        sys.exit(_Status.UNUSABLE)


class _Reporting(click.Command):
    """A call that Click refuses must not leave an earlier JUnit report in place either."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.UsageError as error:
            words = [word for each in args for word in (each.split("=", 1) if each.startswith("--") else [each])]
            for option, value in pairwise(words):
                if option == "--junit" and not value.startswith("-"):
                    with suppress(wb.WorkbenchError):
                        write_unfinished("workbench", error.format_message(), writable(Path(value), JUNIT))
            raise


def _sizes(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in given:
        name, _, size = text.rpartition("=")
        if not (name and size.isdecimal()):
            raise click.BadParameter(f"write NAME=N, as in batch_size=2, and not {printable(text)}.")
        if sizes.setdefault(name, int(size)) != int(size):
            raise click.BadParameter(f"{quoted(name)} is given two sizes. Keep one.")
    return sizes


def _only_one(context: click.Context, option: click.Parameter, given: Sequence[Any]) -> Any:
    if len(given) > 1:
        raise click.BadParameter("it is given more than once. Keep one.")
    return given[0] if given else None


# Every option with a value is `multiple`, since Click would otherwise keep the last one and say nothing.
_inputs = click.option(
    "--inputs",
    type=_PATH,
    multiple=True,
    metavar="FILE",
    help="A .npz, .npy or .pb file, or a test_data_set folder. Repeat it for several runs. Without it, inputs are "
    "generated.",
)
_dims = click.option(
    "--dim", "dims", multiple=True, metavar="NAME=N", callback=_sizes, help="The size of a generated dynamic axis."
)
_html = click.option(
    "--html", type=_PATH, multiple=True, metavar="FILE", help="Write the viewer as one file that works offline."
)
_tolerance = click.option(
    "--tolerance",
    type=click.FloatRange(0),
    multiple=True,
    callback=_only_one,
    help="The relative error that a node may add.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nn-workbench")
def main() -> None:
    """A visual debugger for neural-network graphs.

    Exit status: 0 if all is well, 1 if the model has a fault or differs, 2 if the call or a file is unusable,
    3 if a comparison or a scan is inconclusive.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every encoding has "→", or the names in a model.


@main.command()
@click.argument("model", type=_PATH)
@_inputs
@_dims
@click.option("--backward", is_flag=True, help="Also run the backward pass, from ones in every float output.")
@click.option(
    "--order",
    multiple=True,
    callback=_only_one,
    metavar="POLICY|FILE",
    help="A policy, or your runtime's order: a list of nodes or an onnxruntime profile.",
)
@click.option("--save", type=_PATH, multiple=True, metavar="TRACE", help="Save the whole run as a .wbtrace file.")
@_html
@_json
def run(
    model: Path,
    inputs: Sequence[Path],
    dims: dict[str, int],
    backward: bool,
    order: str | None,
    save: Sequence[Path],
    html: Sequence[Path],
    as_json: bool,
) -> None:
    """Run an ONNX model, and say what went wrong."""
    graph = wb.load(model)

    def outcome(given: Path | None) -> _Outcome:
        job = Job.of(graph, given, backward, None, dims, DEFAULT_LIMITS).ordered(order or "file")
        nodes = len(job.plan().full_graph.nodes)
        with tqdm(total=nodes, unit="node", delay=_SECONDS_BEFORE_A_PROGRESS_BAR, leave=False, disable=None) as bar:
            trace = run_job(job, bar.update)
        return _Outcome(_status_of(trace), trace, lambda: _report(trace))

    _for_each(inputs, outcome, as_json, save, html)


@main.command()
@click.argument("model", type=_PATH)
@click.argument("reference", default="onnxruntime")
@_inputs
@_dims
@_tolerance
@_html
@_json
def compare(
    model: Path,
    reference: str,
    inputs: Sequence[Path],
    dims: dict[str, int],
    tolerance: float | None,
    html: Sequence[Path],
    as_json: bool,
) -> None:
    """Find the first node at which an ONNX model and a reference part ways.

    REFERENCE is another model, a saved trace, a golden file, a file of tensors, or openvino. By default it is
    onnxruntime.
    """
    graph = wb.load(model)

    def outcome(given: Path | None) -> _Outcome:
        fed = Job.of(graph, given, False, None, dims, DEFAULT_LIMITS).fed if dims else given
        comparison = wb.compare(graph, reference, fed, tolerance=tolerance)
        status = {"agrees": _Status.OK, "inconclusive": _Status.INCONCLUSIVE}.get(comparison.status, _Status.FAULT)
        return _Outcome(_worst(status, _status_of(comparison.trace)), comparison, comparison.to_dict)

    _for_each(inputs, outcome, as_json, (), html)


@main.command(cls=_Reporting)
@click.argument("model", type=_PATH)
@click.argument("samples", type=_PATH, nargs=-1, required=True)
@click.option(
    "--reference",
    multiple=True,
    callback=_only_one,
    help="Compare with another model, onnxruntime, openvino, or the outputs that are stored in each sample: stored.",
)
@_tolerance
@click.option(
    "--workers", type=click.IntRange(1), multiple=True, callback=_only_one, help="How many processes to use here."
)
@click.option("--scheduler", multiple=True, callback=_only_one, metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--junit", type=_PATH, multiple=True, callback=_only_one, metavar="FILE", help="Write a JUnit report.")
@_json
def scan(
    model: Path,
    samples: Sequence[Path],
    reference: str | None,
    tolerance: float | None,
    workers: int | None,
    scheduler: str | None,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Find the samples on which an ONNX model fails, and group them by the node at fault.

    SAMPLES are .npz, .npy or .pb files, test_data_set folders, or folders of those.
    """
    if report := junit and writable(junit, JUNIT):  # At once, since the process may be killed.
        write_unfinished(model.name, "The scan did not finish. Its standard error says why.", report)
    graph, paths = wb.load(model), sample_paths(*samples)
    with nullcontext() if scheduler is None else _dask_client(scheduler) as client:
        result = wb.scan(graph, paths, reference, client, tolerance=tolerance, workers=workers)
    if report:
        write_junit(result, report)
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else repr(result))
    if result.interrupted:
        raise KeyboardInterrupt
    if result.unreadable or result.stopped:
        raise wb.WorkbenchError(result.stopped or f"{count(len(result.unreadable), 'sample')} could not be read.")
    sys.exit({"passes": _Status.OK, "fails": _Status.FAULT}.get(result.status, _Status.INCONCLUSIVE))


def _dask_client(address: str) -> Any:
    if importlib.util.find_spec("distributed") is None:
        raise wb.WorkbenchError("--scheduler needs Dask: pip install dask distributed")
    from distributed import Client

    try:
        return Client(address)
    except (OSError, ValueError) as error:
        raise wb.WorkbenchError(f"No Dask scheduler answers at {quoted(address)}: {printable(str(error))}") from error


@main.command("keep-in-float")
@click.argument("low")
@click.argument("reference", type=_PATH)
@click.option(
    "--inputs",
    type=_PATH,
    multiple=True,
    required=True,
    metavar="FILE",
    help="Real inputs: a .npz, .npy or .pb file, or a test_data_set folder. Repeat it for several sets.",
)
@click.option("--held-out", type=_PATH, multiple=True, metavar="FILE", help="Inputs that only check the result.")
@click.option(
    "--target",
    type=float,
    multiple=True,
    callback=_only_one,
    metavar="DB",
    help="The least SQNR of the worst output. By default 20 if quantised, 40 for float16 and 26 for bfloat16.",
)
@click.option("--save", type=_PATH, multiple=True, callback=_only_one, metavar="MODEL", help="Write the mended model.")
@click.option("--html", type=_PATH, multiple=True, callback=_only_one, metavar="FILE", help="Write the viewer.")
@_json
def keep_in_float(
    low: str,
    reference: Path,
    inputs: Sequence[Path],
    held_out: Sequence[Path],
    target: float | None,
    save: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Find the layers that must stay in float, and write the mended model.

    LOW is a quantised or half-precision model, or float16 or bfloat16. REFERENCE is its float original.
    Ctrl+C ends the search, and gives the best that it has found.
    """
    original = wb.load(reference)
    lowered = low if low in ("float16", "bfloat16") else wb.load(low)
    _check_targets(1, {"--save": ([save] if save else [], MODEL), "--html": ([html] if html else [], PAGE)})
    if save:
        writable(save, MODEL, (*original.files, *getattr(lowered, "files", ())))
    result = wb.keep_in_float(lowered, original, inputs, target=target, held_out=held_out or None)
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else repr(result))
    if save:
        wb.save(result.graph, save)
    if html:
        wb.export_html(result, html)
    sys.exit(_Status.OK if result.ok else _Status.FAULT)


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[FILE]")
def lab(arguments: Sequence[str]) -> None:
    """Open JupyterLab on the tour, or on FILE: a notebook, an .onnx model or a .wbtrace file.

    The bundled notebooks are copied to workbench-notebooks/ in this folder. Those that are there already are kept.
    Options, such as --port=9000, go to JupyterLab.
    """
    server = server_arguments(arguments, Path.cwd())
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance(server)  # type: ignore[no-untyped-call]


def _for_each(
    inputs: Sequence[Path],
    outcome_of: Callable[[Path | None], _Outcome],
    as_json: bool,
    traces: Sequence[Path],
    pages: Sequence[Path],
) -> NoReturn:
    """Prints and saves an outcome for each file of inputs, and exits with the worst status."""
    _check_targets(len(inputs) or 1, {"--save": (traces, TRACE), "--html": (pages, PAGE)})
    several, worst = len(inputs) > 1, _Status.OK
    reports: list[dict[str, Any]] = []
    for at, given in enumerate(inputs or [None]):
        if several and not as_json:
            click.echo(f"With {quoted(str(given))}:")
        report: dict[str, Any] = {"inputs_file": str(given)} if several else {}
        try:
            outcome = outcome_of(given)
            worst = _worst(worst, outcome.status)
            try:
                if as_json:
                    report |= outcome.report()
                else:
                    click.echo(repr(outcome.result))
            finally:  # The files are wanted even if nobody reads the text.
                if traces:
                    outcome.result.save(traces[at])
                if pages:
                    wb.export_html(outcome.result, pages[at])
            del outcome  # So that one run is in memory at a time.
        except wb.WorkbenchError as error:
            click.echo(f"Error: {error}", err=True)
            worst = _Status.UNUSABLE
            if several:
                report |= {"ok": False, "error": str(error)}
        reports.append(report)
    if as_json and any(reports):
        click.echo(json.dumps(reports if several else reports[0], indent=2))
    sys.exit(worst)


def _worst(*statuses: _Status) -> _Status:
    return max(statuses, key=list(_Status).index)


def _status_of(trace: wb.Trace) -> _Status:
    """A weights file that is missing is no fault of the model."""
    if trace.ok:
        return _Status.OK
    for finding in trace.findings:
        if finding.kind == "stall" and finding.tensor and finding.tensor in trace.graph.unreadable:
            click.echo(f"Error: {unloaded_weight(trace.graph, finding.tensor, None)}", err=True)
            return _Status.UNUSABLE
    return _Status.FAULT


def _check_targets(runs: int, options: dict[str, tuple[Sequence[Path], Kind]]) -> None:
    """Before the runs, which may be long."""
    taken = set()
    for option, (paths, kind) in options.items():
        if paths and len(paths) != runs:
            raise wb.WorkbenchError(
                f"{option} names {count(len(paths), 'file')} for {count(runs, 'run')}. Give it once for each --inputs."
            )
        for path in paths:
            if (real := writable(path, kind._replace(writer=option)).resolve()) in taken:
                raise wb.WorkbenchError(f"{quoted(str(path))} is named twice, and would be written over.")
            taken.add(real)


def _report(trace: wb.Trace) -> dict[str, Any]:
    def described(value: Any) -> dict[str, Any]:
        return {"shape": getattr(value, "shape", None), "dtype": str(getattr(value, "dtype", type(value).__name__))}

    return {
        "model": trace.graph.name,
        "ok": trace.ok,
        "findings": [asdict(finding) for finding in trace.findings],
        "passes": {
            phase: {"progress": progress, "firings": firings, "seconds": seconds}
            for phase, (progress, firings, seconds) in passes(trace).items()
        },
        "generated": trace.generated,
        "inputs": {name: described(value) for name, value in trace.inputs.items()},
        "outputs": {name: described(value) for name, value in trace.outputs.items()},
    }
