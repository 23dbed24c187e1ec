import numpy as np
import pytest

import workbench as wb
from tests.support.examples import awkwardly_named, diamond


def test_values_take_no_more_than_they_are_given(tmp_path):
    b = wb.Builder()
    h = b.input("x", (4, 64, 64))
    for _ in range(20):
        h = b.Sin(h * np.float32(3))
    trace, sizes = wb.run(b.build(h)), {}
    for budget in (0, 100_000, 400_000):
        wb.export_html(trace, tmp_path / "run.html", value_bytes=budget)
        sizes[budget] = (tmp_path / "run.html").stat().st_size
    assert 50_000 < sizes[100_000] - sizes[0] <= 110_000
    assert 200_000 < sizes[400_000] - sizes[0] <= 440_000


def test_no_name_becomes_markup(tmp_path):
    wb.export_html(wb.run(awkwardly_named()), tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text("utf-8")
    assert (page.count("</script>"), page.count("<img"), page.count("<b>")) == (1, 0, 0)


def test_a_failed_export_leaves_the_earlier_file(tmp_path):
    wb.export_html(diamond(), target := tmp_path / "run.html")
    earlier = target.read_bytes()
    with pytest.raises(wb.WorkbenchError, match="The viewer shows"):
        wb.export_html(3, target)
    with pytest.raises(wb.WorkbenchError, match="value_bytes"):
        wb.export_html(diamond(), target, value_bytes=-1)
    with pytest.raises(wb.WorkbenchError, match="missing"):
        wb.export_html(diamond(), tmp_path / "missing" / "run.html")
    assert (target.read_bytes(), list(tmp_path.iterdir())) == (earlier, [target])
