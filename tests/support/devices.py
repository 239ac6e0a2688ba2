"""The device that the tests of CUDA run on, and what they use to go without a GPU."""

from unittest import mock

from orchestrator.compiler.build import lean


def stock_route():
    """Builds in here take the route that CUDA takes."""
    return mock.patch.object(lean, "can_build", lambda cpu, device: False)
