"""ResNet-50 forward and backward, with every tensor and every gradient kept, beside PyTorch eager."""

import torch
from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, best_of_each, print_ratios
from tests.support import models


def main() -> None:
    inputs, graph, module = models.resnet_inputs(), wb.load(models.resnet_path()), models.resnet_module()
    pixels = torch.from_numpy(inputs["pixel_values"]).requires_grad_()

    def ours() -> wb.Trace:
        trace = wb.run(graph, inputs, backward=True)
        if not trace.ok:
            raise SystemExit(f"A healthy model got a finding: {trace.findings[0]}")
        return trace

    def theirs() -> object:
        return torch.autograd.grad(module(pixels).sum(), [pixels, *module.parameters()])

    torch.set_num_threads(1)
    with threadpool_limits(1):
        times = best_of_each([ours, theirs], 8)
    print_ratios("Forward and backward", [Ratio("ResNet-50, 1×3×224×224", times[0], "PyTorch eager", times[1], 2)])


if __name__ == "__main__":
    main()
