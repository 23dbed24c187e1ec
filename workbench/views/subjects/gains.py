"""The result of keep_in_float: the float model, with each layer's gain, and the curve."""

from collections.abc import Sequence

from workbench.dims.dims import infer_dims
from workbench.findings import Finding
from workbench.precision.mending import Mending, Point, RankedLayer
from workbench.views.numbering import Json
from workbench.views.statistics import portable
from workbench.views.subjects.subject import Subject, without_a_run


class MendingSubject(Subject):
    height = 700

    def __init__(self, mending: Mending) -> None:
        super().__init__(without_a_run(infer_dims(mending.reference)), -1, mending)
        self._mending = mending

    def opening(self) -> tuple[int, str | None]:
        first = next(iter(self._mending.layers or self._mending.ranking), None)
        return self.last, first.node if first and first.node in self.numbers else None

    def findings(self) -> list[tuple[int, Finding]]:
        head, *lines = (line.strip() for line in self.summary.splitlines())
        text = " ".join([f"{head}.", *(line for line in lines if not line.startswith(("Keep ", "By layers")))])
        return [(self.last, Finding("kernel", "info" if self._mending.ok else "error", text, self.opening()[1]))]

    def steps(self, start: int, *, worded: bool = True) -> Json:
        steps = super().steps(start, worded=worded)
        steps["findings"][0]["kind"] = "verdict"
        return steps

    def particulars(self) -> Json:
        mending = self._mending
        return super().particulars() | {
            "mending": {
                "unit": mending.unit,
                "target": portable(mending.target),
                "layers": list(map(self._layer, mending.ranking)),
                "curve": list(map(_point, mending.curve)),
            }
        }

    def trial(self, layers: Sequence[int]) -> Json:
        """What the model scores with the layers that are ticked."""
        return _point(self._mending.trial(self._mending.ranking[at].node for at in layers))

    def _layer(self, layer: RankedLayer) -> Json:
        return {
            "name": layer.node,
            "node": self.numbers.nodes.get(layer.node, -1),
            "gain": portable(layer.gain),
            "kept": layer.kept,
            "size": layer.size,
            "reasons": layer.reasons,
        }


def _point(point: Point) -> Json:
    return point._asdict() | {"score": portable(point.score)}
