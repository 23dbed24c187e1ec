"""Finding things in a viewer on a page."""

import re

from playwright.sync_api import expect


def node(viewer, name):
    return viewer.locator(f'[data-node="{name}"]')


def edge(viewer, tensor):
    return viewer.locator(f'[data-tensor="{tensor}"]')


def press(viewer, *keys):
    viewer.focus()
    for key in keys:
        viewer.page.keyboard.press(key)


def click_button(viewer, label):
    viewer.get_by_role("button", name=label, exact=True).click()


def open_tab(viewer, name):
    viewer.get_by_role("tab", name=name).click()


def attribute_of_all(locator, name):
    return locator.evaluate_all("(elements, name) => elements.map((element) => element.getAttribute(name))", name)


def expect_cursor(viewer, step):
    expect(viewer).to_have_attribute("data-cursor", str(step))


def expect_states(viewer, **states):
    for name, state in states.items():
        expect(node(viewer, name)).to_have_attribute("data-state", state)


def expect_values(viewer, side, start):
    """The first numbers in the inspector's table of the "value" or "gradient"."""
    cells = viewer.locator(f'[data-showing="{side}"] td')
    for index, text in enumerate(start):
        expect(cells.nth(index)).to_have_text(text)


def expect_place(viewer, trail, step):
    """`trail` is as the toolbar gives it, and `step` counts from the start of that run."""
    expect(viewer).to_have_attribute("data-inside", trail)
    expect(viewer.locator(".wb-position")).to_have_text(re.compile(rf"step {step}\b"))


def select(viewer, name):
    """By its title, since the middle of an open body belongs to the nodes inside."""
    expect(node(viewer, name)).to_be_attached()  # A body that is still on its way would not be fitted.
    press(viewer, "f")
    node(viewer, name).locator(".wb-title").click()


def type_into_cell(viewer, side, index, text):
    viewer.locator(f'[data-showing="{side}"] td').nth(index).click()
    viewer.get_by_label("New value").fill(text)
    viewer.page.keyboard.press("Enter")


def expect_nothing_covered(viewer):
    """No label in the drawing lies on another, on a box or on a control, and no text leaves its own box."""
    assert viewer.evaluate(_COVERED) == []


_COVERED = """(root) => {
    const all = (selector) => [...root.querySelectorAll(selector)]
        .filter((each) => each.checkVisibility() && each.getBoundingClientRect().width > 0);
    const name = (each) => each.closest("[data-node], [data-group], [data-tensor]")?.firstChild.textContent
        + ": " + (each.textContent || each.getAttribute("class"));
    // A line of text is a little taller than its letters.
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2.5;
    const measured = (selector) => all(selector).map((each) => [each, each.getBoundingClientRect()]);
    const labels = measured(".wb-label text, .wb-note, .wb-frame text, .wb-branch text");
    const boxes = measured(".wb-box:not(.wb-open) > .wb-body, .wb-head-of-body");
    const found = labels.flatMap(([label, own], index) => [...labels.slice(index + 1), ...boxes]
        .filter(([, other]) => meet(own, other)).map(([other]) => `${name(label)} on ${name(other)}`));
    for (const [text, own] of measured(".wb-box:not(.wb-open) > text:not(.wb-note)"))
        if (own.right > text.parentNode.querySelector(".wb-halo").getBoundingClientRect().right)
            found.push(`${name(text)} leaves its box`);
    const surface = root.querySelector(".wb-pane").getBoundingClientRect();
    const controls = measured(".wb-zoom, .wb-minimap, .wb-legend");
    return found.concat(controls.flatMap(([control, own], index) => [[root, surface], ...controls.slice(index + 1)]
        .filter(([, other]) => meet(own, other)).map(() => `${control.className} covers something`)));
}"""


def expect_queue(viewer, *names):
    expect(viewer.locator("[data-queued]")).to_have_text(list(names))
