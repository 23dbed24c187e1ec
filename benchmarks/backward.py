"""ResNet-50 forward and backward, with every tensor and every gradient kept, beside PyTorch eager."""

import torch
from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, best_of_each, print_ratios
from tests.support import models


def main() -> None:
    image, module = models.resnet_inputs()["pixel_values"], models.resnet_module()
    graph = wb.from_torch(module, image)  # An optimised export would have no batch normalisations left to run.
    pixels = torch.from_numpy(image).requires_grad_()

    def ours() -> wb.Trace:
        trace = wb.run(graph, image, backward=True)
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
