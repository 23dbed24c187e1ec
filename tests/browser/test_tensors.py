"""The Node tab's look at a tensor. A kernel and an exported page must show the same."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support.examples import rnn
from tests.support.viewer import click_button, expect_values, node, press, select


def overflowing_attention():
    """One score overflows, in a head and a row of its own. The mask has -Inf from the first element on."""
    q, k = np.random.default_rng(0).normal(size=(2, 1, 4, 32, 16)).astype(np.float32)
    q[0, 3, 25, 2] = k[0, 3, 17, 2] = 1e19
    mask = np.float32([-np.inf, *[0] * 16, 3e38, *[0] * 14]).reshape(1, 1, 1, 32)
    b = wb.Builder()
    keys = b.Transpose(b.input("k", k.shape), perm=(0, 1, 3, 2), name="keys")
    scores = b.Add(b.MatMul(b.input("q", q.shape), keys, name="scores"), b.parameter("mask", mask), name="masked")
    return wb.run(b.build(b.Softmax(scores, name="p")), {"q": q, "k": k})


def logits(rows=2):
    return np.random.default_rng(0).normal(size=(1, rows, 50_257)).astype(np.float32) * 4


def passed_on(x):
    b = wb.Builder()
    return wb.run(b.build(b.Identity(b.input("x", x.shape, x.dtype), name="y")), x)


def with_nans():
    x = np.ones((3, 20, 20), np.float32)
    x[0, 0, 1], x[1, 12, 9], x[2, 3, 19] = -np.inf, np.nan, np.nan
    return passed_on(x)


def picture():
    x = np.zeros((1, 3, 16, 24), np.float32)
    x[0, 0, :8], x[0, 2, :, 12:] = 1, 1
    return passed_on(x)


def roots():
    b = wb.Builder()
    return wb.run(b.build(b.Sqrt(b.input("x", (3, 12)), name="root")), abs(np.arange(36.0) - 22).reshape(3, 12), True)


def loop():
    return wb.run(rnn(), backward=True)


def wide():
    return passed_on(logits())


@pytest.fixture(params=["kernel", "export"])
def shown(request):
    """Takes a function of this file that gives a trace."""
    if request.param == "export":
        exported = request.getfixturevalue("exported")
        return lambda make: exported(make())
    notebook = request.getfixturevalue("notebook")
    return lambda make: notebook.show(f"from {__name__} import *\n{make.__name__}()")


def expect_element(viewer, text):
    expect(viewer.locator("[data-showing] [data-element]")).to_have_text(text)


def go_to_tensor(viewer, name):
    viewer.locator(".wb-listed").filter(has=viewer.page.get_by_text(name, exact=True)).last.click()


def test_the_blamed_element_is_followed_to_its_cause_and_shown_again(shown):
    viewer = shown(overflowing_attention)
    expect_element(viewer, "[0, 3, 25, 17] = Inf")
    go_to_tensor(viewer, "mask")
    expect_element(viewer, "[0, 0, 0, 17] = 3e+38")
    go_to_tensor(viewer, "scores")
    expect_element(viewer, "[0, 3, 25, 17] = 1e+38")
    click_button(viewer, "Go to the node that made it")
    expect(viewer.locator(".wb-followed")).to_have_text(["[0, 3, 25, 17]", "[0, 3, 25, :]", "[0, 3, :, 17]"])
    go_to_tensor(viewer, "keys")
    expect_element(viewer, "[0, 3, 2, 17] = 1e+19")
    click_button(viewer, "Go to the node that made it")
    expect(viewer.locator(".wb-subject")).to_contain_text("Transpose")
    go_to_tensor(viewer, "k")
    expect_element(viewer, "[0, 3, 17, 2] = 1e+19")
    click_button(viewer, "Show this finding")
    expect_element(viewer, "[0, 3, 25, 17] = Inf")
    viewer.get_by_label("axis 1").fill("0")
    expect_element(viewer, re.compile(r"\[0, 0, 25, 17\]"))
    click_button(viewer, "Go to the blamed element")
    expect_element(viewer, "[0, 3, 25, 17] = Inf")
    expect(viewer.get_by_label("axis 1")).to_have_value("3")


def test_the_element_stays_from_gradient_to_value(shown):
    viewer = shown(roots)
    expect_element(viewer, "[1, 10] = Inf")
    click_button(viewer, "value")
    expect_element(viewer, "[1, 10] = 0")


def test_every_logit_can_be_reached_and_a_row_has_its_top_five(shown):
    viewer, x = shown(wide), logits()
    node(viewer, "y").click()
    for label, position in (("largest", x.argmax()), ("smallest", x.argmin())):
        click_button(viewer, f"Go to the {label}")
        expect_element(viewer, f"{list(map(int, np.unravel_index(position, x.shape)))} = {x.flat[position]:.7g}")
    viewer.get_by_label("axis 1").fill("1")
    viewer.get_by_label("axis 2").fill("50256")
    expect_element(viewer, f"[0, 1, 50256] = {x[0, 1, -1]:.7g}")
    row = x[0, 1].astype(np.float64)
    shares = 100 * np.exp(row) / np.exp(row).sum()
    best = [f"{column}{row[column]:.5g}{shares[column]:.3g}%" for column in np.argsort(-row)[:5]]
    expect(viewer.locator("[data-top]")).to_have_text(best)
    assert viewer.locator(".wb-values").evaluate("(table) => table.scrollWidth <= table.clientWidth")


def test_the_next_nan_passes_over_a_mask_and_goes_round(shown):
    viewer = shown(with_nans)
    node(viewer, "y").click()
    for index in ("[1, 12, 9]", "[2, 3, 19]", "[1, 12, 9]"):
        expect_element(viewer, f"{index} = NaN")
        click_button(viewer, "Go to the next NaN")


def test_an_image_is_drawn_in_its_colours(shown):
    viewer = shown(picture)
    node(viewer, "y").click()
    colour = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data.slice(0, 3)]"
    corners = [viewer.locator(".wb-image").evaluate(colour, at) for at in ([0, 0], [23, 0], [0, 15], [23, 15])]
    assert corners == [[255, 0, 0], [255, 0, 255], [0, 0, 0], [0, 0, 255]]


def test_an_iteration_that_is_not_there_stands_above_no_values(shown):
    viewer, trace = shown(loop), loop()
    select(viewer, "h")
    field, cells = viewer.locator(".wb-tensor").get_by_label("iteration"), viewer.locator(".wb-tensor td")
    field.fill("2")
    expect_values(viewer, "gradient", [f"{value:.5g}" for value in trace.grad("h", 2)[0]])
    for text in ("4", "-1", "1.5", ""):
        field.fill(text)
        expect(viewer.locator(".wb-tensor")).to_contain_text("from 0 to 3")
        expect(cells.first).to_be_hidden()
    press(viewer, *["ArrowLeft"] * (trace.step - len(trace.order()) - 1))  # To the first step of the backward pass.
    expect(cells).to_have_count(0)
    expect(field).to_have_value("2")
    field.fill("3")
    click_button(viewer, "value")
    expect_values(viewer, "value", [f"{value:.5g}" for value in trace.value("h", 3)[0]])
    press(viewer, *["ArrowLeft"] * 10)
    expect(viewer.locator(".wb-tensor")).to_contain_text("no value for iteration 3")


def test_an_export_has_the_extremes_of_a_large_tensor_and_says_what_it_left_out(exported):
    x = logits(8)
    viewer = exported(passed_on(x), value_bytes=200_000)
    node(viewer, "y").click()
    click_button(viewer, "Go to the largest")
    expect_element(viewer, re.compile(f"= {x.max():.7g}"))
    viewer.get_by_label("axis 2").fill("31000")
    expect(viewer.locator(".wb-tensor")).to_contain_text("left out of this file")
    expect(viewer.locator(".wb-tensor td")).to_have_count(0)


@pytest.mark.parametrize(
    ("x", "texts"),
    [
        (np.array(["</script><img src=x>", "é"], object), ["</script><img src=x>", "é"]),
        (np.int64([2**62 + 1, -1]), ["4611686018427387905", "-1"]),
        (np.array([True, False]), ["True", "False"]),
        (np.array([1e-300, 123456.0]), ["1e-300", "1.2346e+5"]),
        (np.array(0.1, np.float16), ["0.099976"]),
    ],
)
def test_an_export_gives_each_dtype_as_it_is(exported, x, texts):
    viewer = exported(passed_on(x))
    node(viewer, "y").click()
    expect(viewer.locator("[data-showing] td")).to_have_text(texts)


def test_a_kernel_follows_an_element_through_a_slice_that_reverses(notebook):
    viewer = notebook.show("""
b = wb.Builder()
wb.run(b.build(b.Slice(b.input("x", (20,)), [-3], [0], [0], [-2], name="part")), np.arange(20) * 10)""")
    node(viewer, "part").click()
    viewer.locator("[data-showing] td").nth(2).click()
    expect_element(viewer, "[2] = 130")
    expect(viewer.locator(".wb-followed").nth(1)).to_have_text("[13]")
    go_to_tensor(viewer, "x")
    expect_element(viewer, "[13] = 130")


def test_run_to_here_cannot_be_pressed_where_the_run_stands(notebook):
    viewer = notebook.show("wb.debug(diamond(), [1, 2], backward=True)")
    node(viewer, "c").click()
    button = viewer.get_by_role("button", name="Run to here")
    for _ in ("forward", "backward"):
        button.click()
        expect(button).to_be_disabled()
        press(viewer, "ArrowRight")
    expect(viewer).to_have_attribute("data-phase", "backward")


def test_with_a_busy_or_a_new_kernel_no_numbers_stay_under_another_name(notebook):
    viewer = notebook.show("wb.run(diamond(), [1, 2])")
    inspector, cells = viewer.locator(".wb-inspector"), viewer.locator(".wb-inspector td")
    node(viewer, "c").click()
    expect_values(viewer, "value", ["-2.7183"])
    with notebook.busy("import time; time.sleep(60)"):
        go_to_tensor(viewer, "b")
        expect(inspector).to_contain_text("Waiting for the kernel", use_inner_text=True)
        expect(cells.first).to_be_hidden()
        node(viewer, "a").click()
        expect(viewer.locator(".wb-subject")).to_contain_text("Relu")
        expect(cells.first).to_be_hidden()
    expect_values(viewer, "value", ["1", "2"])
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    notebook.wait_until_idle()
    node(viewer, "d").click()
    expect(viewer.locator(".wb-subject")).to_contain_text("Tanh")
    expect(inspector).to_contain_text(re.compile("[Rr]un the cell"), use_inner_text=True)
    expect(cells.first).to_be_hidden()
