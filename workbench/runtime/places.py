"""A place in a run at any depth, and moving on from it.

What is recorded is only walked through. At the end of that, the engine is made to go on.
"""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.graph.node import GRADIENT_DOMAIN
from workbench.runtime.engine import Engine
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording


class Place(NamedTuple):
    """After `step` firings of a recording.

    In a body, `outer` is the place before the firing that holds it, and `run` says which of that firing's runs it is.
    """

    recording: Recording
    step: int
    outer: "Place | None" = None
    run: int = 0

    @property
    def trail(self) -> "list[Place]":
        """From the outside in."""
        return [*self.outer.trail, self] if self.outer else [self]

    @property
    def is_at_the_start(self) -> bool:
        """A run that is differentiated holds its forward pass again, which is passed over."""
        latest, plan = self.recording.firings[self.step], self.recording.plan
        return latest is None or bool(self.outer and plan.backward and plan.phase_of(latest.node) == "forward")


class Walker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def firing(self, place: Place) -> Firing | None:
        """The one that comes next in its recording, or None at the end of that."""
        if place.step < place.recording.head:
            return place.recording.firings[place.step + 1]
        return self.engine.firing_in(place.recording)

    def over(self, place: Place) -> Place:
        """After the next firing, with all that is inside it."""
        while place.recording.head == place.step and (firing := self.engine.upcoming):
            self.engine.step_into(firing)
        return Place(place.recording, place.step + 1, place.outer, place.run)

    def into(self, place: Place) -> Place:
        """The start of the first run inside the next firing, or after that firing if it has none."""
        engine, recording = self.engine, place.recording
        if recording.head == place.step and engine.stack[-1].recording is recording and (firing := engine.upcoming):
            engine.step_into(firing)
        return self._run_beside(place, None, 1) or self.over(place)

    def onwards(self, place: Place) -> Place:
        """From anywhere in a run of a body to the start of the next, or to after the node if that was its last."""
        assert place.outer is not None
        while place.recording.end is None and (firing := self.engine.upcoming):
            self.engine.step_into(firing)
        return self._run_beside(place.outer, place.run, 1) or self.over(place.outer)

    def back(self, place: Place) -> Place:
        """Before the latest firing. From the start of a node's first run, that is before the node."""
        while place.outer and place.is_at_the_start:
            earlier = self._run_beside(place.outer, place.run, -1)
            if earlier is None:
                return place.outer
            place = earlier._replace(step=earlier.recording.head)
        return place._replace(step=max(place.step - 1, 0))

    def _runs(self, outer: Place) -> Sequence[Recording]:
        if outer.step < outer.recording.head:
            return outer.recording.inside.get(outer.step + 1, ())
        return self.engine.runs_in(outer.recording)

    def _run_beside(self, outer: Place, run: int | None, way: int) -> Place | None:
        """The start of the run that comes after this one, or before it. A gradient takes the last run first."""
        holder = self.firing(outer)
        if holder is None or holder.node.domain != GRADIENT_DOMAIN:
            runs, at = self._runs(outer), 0 if run is None else run + way
            return Place(runs[at], 0, outer, at) if 0 <= at < len(runs) else None
        engine = self.engine
        # After an edit, a gradient may first have to run its body forward again.
        while run is None and (runs := engine.runs_in(outer.recording)) and outer.step == outer.recording.head:
            if any(each.plan.backward for each in reversed(runs)) or not engine.upcoming:
                break
            engine.step_into(engine.upcoming)
        runs = self._runs(outer)
        for at in range(len(runs) - 1 if run is None else run - way, -1 if way > 0 else len(runs), -way):
            if runs[at].plan.backward:
                place = Place(runs[at], 0, outer, at)
                while (firing := self.firing(place)) and runs[at].plan.phase_of(firing.node) == "forward":
                    place = self.over(place)
                return place
        return None
