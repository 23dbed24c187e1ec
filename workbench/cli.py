"""The `workbench` command. It exits with 0 if all is well, 1 if the model has a fault, and 2 if it could not tell."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

import workbench as wb
from workbench.limits import DEFAULT_LIMITS
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import printable
from workbench.trace.summary import passes
from workbench.views.jupyter.lab import server_arguments

_PATH = click.Path(path_type=Path)
_SECONDS_BEFORE_A_PROGRESS_BAR = 1


class _Unusable(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except wb.WorkbenchError as error:
            raise _Unusable(str(error)) from error
        except KeyboardInterrupt:
            ctx.exit(130)  # Click's own 1 would say that the model has a fault.


def _sizes(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for text in given:
        name, _, size = text.rpartition("=")
        if not (name and size.isdecimal()):
            raise click.BadParameter(f"write NAME=N, as in batch_size=2, and not {printable(text)}.")
        sizes[name] = int(size)
    return sizes


_inputs = click.option(
    "--inputs",
    type=_PATH,
    metavar="FILE",
    help="A .npz, .npy or .pb file, or a test_data_set folder. Without it, inputs are generated.",
)
_dims = click.option(
    "--dim", "dims", multiple=True, metavar="NAME=N", callback=_sizes, help="The size of a generated dynamic axis."
)
_html = click.option("--html", type=_PATH, metavar="FILE", help="Write the viewer as one file that works offline.")
_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nn-workbench")
def main() -> None:
    """A visual debugger for neural-network graphs.

    Exit status: 0 if all is well, 1 if the model has a fault or differs, 2 if the call or a file is unusable.
    """


@main.command()
@click.argument("model", type=_PATH)
@_inputs
@_dims
@click.option("--backward", is_flag=True, help="Also run the backward pass, from ones in every float output.")
@click.option("--save", type=_PATH, metavar="TRACE", help="Save the whole run as a .wbtrace file.")
@_html
@_json
def run(
    model: Path,
    inputs: Path | None,
    dims: dict[str, int],
    backward: bool,
    save: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Run an ONNX model, and say what went wrong."""
    _check_targets([save, html], [model, inputs])
    job = Job.of(wb.load(model), inputs, backward, None, dims, DEFAULT_LIMITS)
    nodes = len(job.plan().full_graph.nodes)
    with tqdm(total=nodes, unit="node", delay=_SECONDS_BEFORE_A_PROGRESS_BAR, leave=False, disable=None) as bar:
        trace = run_job(job, bar.update)
    click.echo(json.dumps(_report(trace), indent=2) if as_json else repr(trace))
    if save:
        trace.save(save)
    if html:
        wb.export_html(trace, html)
    sys.exit(0 if trace.ok else 1)


@main.command()
@click.argument("model", type=_PATH)
@click.argument("reference", default="onnxruntime")
@_inputs
@_dims
@click.option("--tolerance", type=click.FloatRange(0), help="The relative error that a node may add.")
@_html
@_json
def compare(
    model: Path,
    reference: str,
    inputs: Path | None,
    dims: dict[str, int],
    tolerance: float | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Find the first node at which an ONNX model and a reference part ways.

    REFERENCE is another model, a saved trace, a golden file or a file of tensors. By default it is onnxruntime.
    """
    _check_targets([html], [model, inputs, Path(reference)])
    graph = wb.load(model)
    given = Job.of(graph, inputs, False, None, dims, DEFAULT_LIMITS).fed if dims else inputs
    comparison = wb.compare(graph, reference, given, tolerance=tolerance)
    click.echo(json.dumps(comparison.to_dict(), indent=2) if as_json else repr(comparison))
    if html:
        wb.export_html(comparison, html)
    sys.exit(0 if comparison.ok and comparison.trace.ok else 1)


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


def _check_targets(targets: Sequence[Path | None], sources: Sequence[Path | None]) -> None:
    """Before the run, which may be long."""
    taken = {path.resolve() for path in sources if path}
    for target in filter(None, targets):
        if target.resolve() in taken:
            raise click.UsageError(f"{printable(str(target))} is named twice, and would be written over.")
        if target.is_dir() or not target.parent.is_dir():
            raise click.UsageError(f"Cannot write {printable(str(target))}: name a file in a folder that exists.")
        taken.add(target.resolve())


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
