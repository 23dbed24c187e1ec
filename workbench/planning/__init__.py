"""Planning for a device: which backend runs each node, and where each tensor lies in one shared buffer."""

from workbench.planning.backend import Backend
from workbench.planning.cost_table import CostTable
from workbench.planning.memory import MemoryPlan, plan_memory
from workbench.planning.placement import Placement
from workbench.planning.placing import heft, place

__all__ = ["Backend", "CostTable", "MemoryPlan", "Placement", "heft", "place", "plan_memory"]
