"""Large graphs in real JupyterLab: the time until they are readable, beside Netron, and what a step or a pan costs."""

import statistics
import tempfile
import time
from pathlib import Path

import netron
import numpy as np
from playwright.sync_api import Locator, Page

import workbench as wb
from benchmarks.timing import Ratio, print_ratios, seconds
from tests.support.examples import residual_blocks
from tests.support.jupyterlab import Lab, free_port, jupyterlab

FRAME_SECONDS = 1 / 60
REPEATS = 3

# One gesture per frame, so the time between frames holds the script, the layout and the painting.
_FRAME_TIMES = """async (root, gesture) => {
    const act = {
        step: () => root.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowRight" })),
        pan: () => root.querySelector(".wb-surface").dispatchEvent(new WheelEvent("wheel", { deltaY: 60 })),
    }[gesture];
    const frame = () => new Promise((resolve) => requestAnimationFrame(() => resolve(performance.now())));
    const times = [await frame()];
    while (times.length <= 200) {
        act();
        times.push(await frame());
    }
    return times.slice(1).map((time, index) => (time - times[index]) / 1000);
}"""

# Timed in the page, since Playwright looks only every half second. The last frame paints what was found.
_CLOCK = """async (selector) => {
    const start = performance.now();
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector(selector)) await frame();
    await frame();
    return (performance.now() - start) / 1000;
}"""


def irregular(nodes: int) -> wb.Graph:
    """No two stretches of it are alike, so no layout can be used twice."""
    random, b = np.random.default_rng(0), wb.Builder("irregular")
    tensors = [b.input("x", (2, 8))] * 6
    for _ in range(nodes):
        reach = int(random.integers(1, 7))
        tensors.append(b.Mean(tensors[-1], tensors[-reach]) if reach > 3 else b.Tanh(tensors[-1]))
    return b.build(tensors[-1])


def until_it_opens(lab: Lab, graph: str) -> tuple[float, float, Locator]:
    """From running the cell that calls `wb.show` on a trace, in a new kernel, to drawn nodes, and to the last step."""
    lab.new_notebook(f"{time.monotonic_ns()}.ipynb")
    lab.python(f"from benchmarks.viewer import *; trace = wb.run({graph})")
    lab.page.evaluate(f"() => {{ window.clocks = ['[data-node]', '[data-cursor]'].map({_CLOCK}) }}")
    viewer = lab.show("wb.show(trace)")
    readable, playable = lab.page.evaluate("Promise.all(clocks)")
    return readable, playable, viewer


def until_netron_draws(page: Page, model: Path) -> float:
    address = ("127.0.0.1", free_port())
    origin = "http://{}:{}/".format(*address)
    netron.start(str(model), address=address, browse=False)
    try:
        # Its page also calls analytics hosts.
        page.route(lambda url: not url.startswith(origin), lambda route: route.abort())
        # It opens the model when its cookie notice is accepted.
        page.add_init_script(f"""addEventListener("click", async () => {{
            console.log("drawn", await ({_CLOCK})("body.default .node"));
        }})""")
        page.goto(origin)
        with page.expect_console_message(lambda message: message.text.startswith("drawn"), timeout=600_000) as drawn:
            page.click("#message-button")
        return float(drawn.value.text.split()[1])
    finally:
        netron.stop(address)
        page.close()


def main() -> None:
    opening, playing, gestures = [], [], []
    with tempfile.TemporaryDirectory() as folder, jupyterlab(Path(folder)) as lab:
        for kind in (residual_blocks, irregular):
            wb.save(kind(5000), model := Path(folder, f"{kind.__name__}.onnx"))
            theirs = min(until_netron_draws(lab.page.context.browser.new_page(), model) for _ in range(REPEATS))
            for nodes, target in ((5000, 0.2), (50_000, 1)):
                title = f"{nodes:,} nodes, {kind.__name__.replace('_', ' ')}"
                times = []
                for repeat in range(REPEATS):
                    if repeat:
                        lab.close_notebook()
                    *taken, viewer = until_it_opens(lab, f"{kind.__name__}({nodes})")
                    times.append(taken)
                readable, playable = map(min, zip(*times, strict=True))
                opening.append(Ratio(title, readable, "Netron's 5,000", theirs, target))
                playing.append(Ratio(title, playable, "Netron's 5,000", theirs, None))
                viewer.press("Home")
                for gesture in ("step", "pan"):
                    slow = statistics.quantiles(viewer.evaluate(_FRAME_TIMES, gesture), n=10)[-1]
                    gestures.append(Ratio(f"a {gesture}, {title}", slow, "a frame", FRAME_SECONDS, 2, seconds))
                lab.close_notebook()
    print_ratios("Until a graph is readable", opening)
    print_ratios("Until all its steps are there", playing)
    print_ratios("Gestures, 90th percentile of 200", gestures)


if __name__ == "__main__":
    main()
