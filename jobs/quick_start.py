"""Shortcuts through the start of the embedded Ray, for which `ray.init` has no switches. They halve its time.

They run in the keeper process alone. Where a release of Ray has other names, they do nothing and it starts more slowly.
"""

import contextlib
import re
import runpy
import sys
import time
from typing import Any

import ray


def apply() -> None:
    with contextlib.suppress(AttributeError):
        # The usage reporter and the autoscaler's monitor.
        node = ray._private.node.Node
        node.start_api_server = node.start_monitor = lambda *arguments, **options: None
    with contextlib.suppress(AttributeError):
        _empty_the_agent(ray._private.services)
    with contextlib.suppress(AttributeError):
        _watch_for_the_node(ray._private.services)


def _empty_the_agent(services: Any) -> None:
    """A node waits for its dashboard agent, which would first import the whole dashboard."""
    start = services.start_ray_process

    def start_ray_process(command: list[str], *arguments: Any, **options: Any) -> Any:
        script = r"^(--dashboard_agent_command=.*? -u) "
        command = [re.sub(script, rf"\1 -P -m {__name__} ", word) for word in command]
        return start(command, *arguments, **options)

    services.start_ray_process = start_ray_process
    ray._private.utils.get_dashboard_dependency_error = lambda: ImportError("the embedded Ray has no dashboard")


def _watch_for_the_node(services: Any) -> None:
    """Ray looks for its new node only once a second."""
    get = services.get_node

    def get_node(address: str, *arguments: Any, **options: Any) -> Any:
        with contextlib.suppress(AttributeError, TypeError):
            client, deadline = ray._raylet.GcsClient(address=address), time.monotonic() + 10
            while not client.get_all_node_info() and time.monotonic() < deadline:
                time.sleep(0.02)
        return get(address, *arguments, **options)

    services.get_node = get_node


if __name__ == "__main__":  # as the agent: the arguments are Ray's own script and its options
    import ray.dashboard.utils

    ray.dashboard.utils.get_all_modules = lambda kind: []
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
