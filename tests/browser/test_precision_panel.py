from playwright.sync_api import expect

import workbench as wb
from tests.precision.test_keeping import mlp, sets_for
from tests.support import quantisers


def mended():
    return wb.keep_in_float(quantisers.dynamic(mlp()), mlp(), sets_for(mlp()), target=28)


def test_a_tick_measures_that_choice(notebook):
    viewer = notebook.show("from tests.browser.test_precision_panel import mended\nmended()")
    outcome, result = viewer.locator("[data-outcome]"), mended()
    expect(viewer.locator(".wb-banner")).to_contain_text("with 2 of 6 layers in float")
    expect(viewer.locator('[data-painted="yes"]')).to_have_count(6)
    expect(outcome).to_contain_text(f"2 kept: {result.after:.1f} dB")
    viewer.locator('[data-layer="fc2"] input').click()
    expect(outcome).to_contain_text(f"1 kept: {result.trial('fc3').score:.1f} dB")
    expect(outcome).to_contain_text("misses the target")
    expect(viewer.locator("[data-layer] input:checked")).to_have_count(1)
    viewer.locator('[data-layer="fc2"] .wb-cut').click()
    expect(viewer.locator("[data-node][data-selected]")).to_have_attribute("data-node", "fc2")
    expect(viewer.locator(".wb-panel")).to_contain_text('Channel 5 of "w2"')
    viewer.locator('[data-layer="fc2"] input').click()
    expect(outcome).to_contain_text("reaches the target")


def test_an_export_says_that_it_cannot_measure(exported):
    viewer = exported(mended())
    viewer.locator('[data-layer="fc2"] input').click()
    expect(viewer.locator("[data-outcome]")).to_contain_text("Only a notebook")
