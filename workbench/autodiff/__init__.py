"""The backward pass as more graph. Start reading at `driver`."""

from workbench.autodiff import gradient_node  # noqa: F401 (Importing it defines the operator.)
