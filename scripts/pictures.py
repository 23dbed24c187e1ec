"""Takes the pictures in docs/pictures from real JupyterLab: `make pictures`."""

import io
import sys
import tempfile
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw
from playwright.sync_api import Locator

from tests.support.jupyterlab import REPOSITORY, Lab, jupyterlab
from tests.support.viewer import open_tab, press

FOLDER = REPOSITORY / "docs" / "pictures"
FRAMES_PER_STEP = 8

PLAYED = """
b = wb.Builder("demo")
x = b.input("x", (4, 6), axes=("N", "C"))
graph = b.build(y=b.Relu(b.Sqrt(b.Relu(x, name="relu0"), name="sqrt0"), name="relu1"))
wb.run(graph, np.arange(1, 25).reshape(4, 6), backward=True)
"""
MINILM = """
from tests.support.models import minilm_inputs, minilm_path
graph, inputs = wb.load(minilm_path()), minilm_inputs(tokens=24)
"""
BROKEN = f"""{MINILM}
import onnx
model = onnx.load(minilm_path())
epsilon = next(node for node in model.graph.node if node.name == "/encoder/layer.3/output/LayerNorm/Constant_1")
epsilon.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32(-1e12)))  # For 1e-12.
wb.show(wb.debug(wb.load(model), inputs), height=620)
"""
STILLS = {
    "minilm": f"""{MINILM}
trace = wb.run(graph, inputs)
view = wb.show(trace)
view.selection = "/encoder/layer.2/attention/self/Softmax"
view.cursor = trace.order().index(view.selection) + 1
view""",
    "stall": "wb.show(wb.run(without_its_source(), backward=True), height=560)",
    "nan": """
b = wb.Builder()
scores = b.Add(b.input("x", (3,)), np.float32([0, 0, -np.inf]), name="mask")
shifted = b.Sub(b.Softmax(scores, name="softmax"), 0.2, name="shift")
wb.run(b.build(y=b.Tanh(b.Sqrt(shifted, name="sqrt"), name="tanh")), [1, 2, 3])""",
    "compare": f'{MINILM}wb.compare(wb.load(minilm_path("model_quantized.onnx")), graph, inputs)',
    "scan": """
def model(limit):
    b = wb.Builder("score")
    hidden = b.Min(b.Exp(b.input("x", (64,)), name="exp"), np.float32(limit), name="clip")
    return b.build(y=b.Softmax(b.Log(b.Sub(hidden, 0.02), name="log")))
samples = list(np.random.default_rng(0).normal(size=(600, 64)))
wb.scan(model(45), samples, wb.with_precision(model(60), "float16"), progress=False)""",
    "placement": "from tests.planning.test_heft import COSTS, TRANSFERS\nwb.heft(COSTS, TRANSFERS)",
    "inside": """
debugger = wb.debug(decoder(), [1, 2])
debugger.run_to("large", iteration=1)
debugger.set_value("twice", [4, 0.5])
debugger.break_at("gate")
view = wb.show(debugger, height=660)
view.address = ["decode", "double"]
view""",
    "schedule": "wb.run(branches(4), workers=3)",
    "memory": "wb.plan_memory(cnn(), backward=True)",
}

# Screenshots take too long to catch a token in flight, so its animation is held at chosen moments.
_STEP_AND_HOLD = """(root) => {
    root.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowRight" }));
    for (const token of root.querySelectorAll(".wb-token")) token.getAnimations()[0].pause();
}"""
_HOLD_AT = """(root, share) => {
    for (const token of root.querySelectorAll(".wb-token")) {
        const [flight] = token.getAnimations();
        if (share < 1) flight.currentTime = share * flight.effect.getTiming().duration;
        else token.remove();
    }
}"""


def photograph(viewer: Locator, patience: int = 0) -> Image.Image:
    viewer.page.mouse.move(0, 0)
    viewer.page.wait_for_timeout(patience)
    return Image.open(io.BytesIO(viewer.screenshot())).convert("RGB")


def film(lab: Lab) -> None:
    viewer = lab.show(PLAYED)
    steps = int(viewer.get_attribute("data-cursor") or 0)
    open_tab(viewer, "Node")
    press(viewer, "Home")
    frames, milliseconds = [], []
    for _ in range(steps):
        viewer.evaluate(_STEP_AND_HOLD)
        for frame in range(1, FRAMES_PER_STEP + 1):
            viewer.evaluate(_HOLD_AT, frame / FRAMES_PER_STEP)
            frames.append(photograph(viewer, 1000 if frame == 1 else 0))
            milliseconds.append(1100 if frame == FRAMES_PER_STEP else 70)
    # A reader that does not animate shows the first frame, so the film starts with its last.
    durations = [milliseconds[-1], *milliseconds[:-1]]
    frames[-1].save(FOLDER / "playing.png", save_all=True, append_images=frames[:-1], duration=durations)


def debugging(lab: Lab) -> None:
    """MiniLM with a mistyped epsilon: stop at the NaN, follow it to the constant, mend that, and run to the end."""
    viewer, frames = lab.show(BROKEN), []

    def shoot(pointed: Locator | None = None) -> None:
        frames.append(picture := photograph(viewer, 1500))
        if pointed and (box := pointed.bounding_box()) and (origin := viewer.bounding_box()):
            left, top = box["x"] - origin["x"], box["y"] - origin["y"]
            corners = left - 4, top - 4, left + box["width"] + 4, top + box["height"] + 4
            ImageDraw.Draw(picture).rounded_rectangle(corners, 7, outline="#c34ff0", width=3)

    def click(target: Locator) -> None:
        shoot(target)
        target.click()

    shoot(stop := viewer.get_by_label("Add a breakpoint"))
    stop.select_option("after the first NaN or Inf")
    click(resume := viewer.get_by_role("button", name="Continue"))
    click(viewer.locator(".wb-listed").nth(1))
    click(viewer.get_by_role("button", name="Go to the node that made it"))
    click(viewer.locator(".wb-listed").nth(2))
    click(viewer.locator('[data-showing="value"] td').first)
    viewer.get_by_label("New value").fill("1e-12")
    shoot()
    viewer.page.keyboard.press("Enter")
    click(resume)
    shoot()
    frames[0].save(FOLDER / "debugging.png", save_all=True, append_images=frames[1:], duration=2000)


def still(lab: Lab, name: str, code: str) -> None:
    viewer = lab.show(code)
    if name == "schedule":
        open_tab(viewer, "Schedule")
        viewer.get_by_label("Another order").select_option("memory")
        press(viewer, "ArrowLeft")
    photograph(viewer, 2500).save(FOLDER / f"{name}.png", optimize=True)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, jupyterlab(Path(folder)) as lab:
        lab.new_notebook()
        takes = {"playing": film, "debugging": debugging}
        takes |= {name: partial(still, name=name, code=code) for name, code in STILLS.items()}
        for name in sys.argv[1:] or takes:
            takes[name](lab)


if __name__ == "__main__":
    main()
