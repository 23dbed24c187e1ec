import pytest
from hypothesis import HealthCheck, settings

from workbench.graph.schemas import user_operators
from workbench.ops.core import registry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _forget_registered_operators():
    yield
    registry.overrides.clear()
    user_operators.clear()
