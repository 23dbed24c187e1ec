import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support.examples import AWKWARD_NAMES, ONE_TO_FIFTY, awkwardly_named, diamond, mlp, without_its_source
from tests.support.viewer import attribute_of_all, expect_states, expect_values, node, open_tab, press


def test_it_plays_and_has_values_and_gradients(exported):
    viewer = exported(wb.run(without_its_source(), {"source": ONE_TO_FIFTY}, backward=True))
    node(viewer, "relu0").click()
    expect_values(viewer, "gradient", ["0.5", "0.35355", "0.28868", "0.25"])
    press(viewer, "Home", "ArrowRight")
    expect_states(viewer, relu0="done", sqrt0="ready")
    expect_values(viewer, "value", ["1", "2", "3"])
    viewer.locator(".wb-slicer input").fill("1")
    expect_values(viewer, "value", ["26", "27", "28"])
    open_tab(viewer, "Schedule")
    expect(viewer.locator("[data-slot]")).to_have_count(3)


def test_with_no_room_for_values_it_has_statistics_and_says_so(exported):
    viewer = exported(wb.run(diamond(), np.array([3, 7])), value_bytes=0)
    node(viewer, "a").click()
    expect(viewer.locator(".wb-facts")).to_contain_text("max 7")
    expect(viewer.locator(".wb-tensor")).to_contain_text("value_bytes")
    expect(viewer.locator(".wb-tensor td")).to_have_count(0)


def test_names_stay_text(exported):
    viewer = exported(wb.run(awkwardly_named(), backward=True))
    assert attribute_of_all(viewer.locator("[data-node]"), "data-node") == AWKWARD_NAMES
    assert viewer.page.title() == f"{AWKWARD_NAMES[1]} · Workbench"
    expect(viewer.page.locator("img")).to_have_count(0)


@pytest.mark.parametrize(
    ("make", "drawn"),
    [
        (lambda: mlp(), '[data-node="fc1"]'),
        (lambda: wb.debug(mlp()), '[data-node="fc1"][data-state="ready"]'),
        (lambda: wb.compare(mlp(), "onnxruntime"), ".wb-difference canvas"),
        (lambda: wb.plan_memory(mlp(), backward=True), "[data-block]"),
        (lambda: wb.heft({"a": {"cpu": 1}}, {}), '[data-task="a"]'),
    ],
    ids=["graph", "debugger", "comparison", "memory", "placement"],
)
def test_all_that_can_be_shown_can_be_exported(exported, make, drawn):
    expect(exported(make()).locator(drawn).first).to_be_attached()
