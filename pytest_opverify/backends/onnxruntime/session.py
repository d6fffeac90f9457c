"""Runs a model on one provider, with a scope's variables as its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnxruntime

from pytest_opverify.backends.onnxruntime import tensors
from pytest_opverify.backends.onnxruntime.providers import CPU, CUDA
from pytest_opverify.core.place import Place
from pytest_opverify.core.run import NO_SESSION, current_run
from pytest_opverify.core.scope import Scope

__tracebackhide__ = True


def stored(scope: Scope, name: str) -> Any:
    """The variable's `OrtValue`, or a list of them."""
    return scope._home(name)._store.get(name)


def run_model(
    model: bytes | str,
    title: str,
    scope: Scope,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    optimize: bool,
) -> None:
    """`inputs` and `outputs` map the graph's names to those of variables."""
    session = _open(model, title, scope.place, optimize)
    feed = {name: stored(scope, variable) for name, variable in inputs.items()}
    types = [value.type for value in (*session.get_inputs(), *session.get_outputs())]
    if all(kind.startswith("tensor") for kind in types):
        results = session.run_with_ort_values(list(outputs), feed)
    else:
        # Sequences pass only as NumPy arrays, and then nothing can be in an ml_dtypes type.
        arrays = {name: scope[variable] for name, variable in inputs.items()}
        results = session.run(
            list(outputs),
            {name: list(x) if isinstance(feed[name], list) else x for name, x in arrays.items()},
        )
    for variable, result in zip(outputs.values(), results, strict=True):
        # A copy, since a result may lie in memory of the session or of an input.
        scope._write(variable, tensors.to_array(result) if tensors.is_tensor(result) else result)
    current_run().doubts.discard(NO_SESSION)


def _open(model: bytes | str, title: str, place: Place, optimize: bool) -> Any:
    provider, options = place.native
    if provider == CUDA:
        options = {**options, "use_tf32": str(int(place.allow_tf32))}

    def start(strict: bool) -> Any:
        settings = onnxruntime.SessionOptions()
        if not optimize:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(strict)))
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # With `enable_fallback`, the Python layer answers an error by trying the CPU.
        session = onnxruntime.InferenceSession(
            model, settings, providers=[(provider, options)], enable_fallback=False
        )
        session.disable_fallback()
        return session

    if provider == CPU:
        return start(strict=False)
    try:
        session = start(strict=True)
    except Exception as error:
        if "fallback to CPU EP" not in str(error):
            raise
    else:
        if provider in session.get_providers():
            return session
    session = start(strict=False)
    place.report_fallback(f"{_left_to_the_cpu(session) or title} ran on the CPU, not on {provider}")
    return session


def _left_to_the_cpu(session: Any) -> str:
    """Older releases do not tell."""
    parts: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
    nodes = [node for part in parts if part.ep_name == CPU for node in part.get_nodes()]
    return ", ".join(sorted({node.op_type for node in nodes}))
