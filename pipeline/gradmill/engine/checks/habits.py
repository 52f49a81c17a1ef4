"""Learns from one sample what a model does beyond computing its output, before any row depends on it.

An audit cannot find these things, since its plain backward pass would be misled in the same way as the engine's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradmill.engine import batches
from gradmill.engine.checks.trace import Trace
from gradmill.engine.draws import DrawWatch
from gradmill.engine.forward import Forward, is_machine_error
from gradmill.engine.graph.graph import leaves
from gradmill.engine.preparation import Cache, Habits, overrides_modes, own_eval_mode
from gradmill.engine.samples import Samples
from gradmill.engine.state import Held, Snapshot
from gradmill.engine.wrappers import require_no_collectives
from gradmill.errors import Refusal, listed

_DYNAMICALLY_QUANTIZED = ("torch.ao.nn.quantized.dynamic", "torch.ao.nn.intrinsic.quantized.dynamic")


@dataclass
class Observation:
    """What one forward pass did. The model is as it was before."""

    loss: Tensor
    in_graph: set[Tensor]  # the leaves of the loss's graph
    flags_read: set[Tensor]
    written: set[Tensor]
    moved_statistic: str | None
    derived: list[Held]  # what the pass stored in the model, computed from selected weights and not from the sample
    cut_off: list[Held]  # those of them that the loss uses, that have no graph, and that the next pass would use too
    constants_used: list[Held]  # what the model held before, and the loss uses
    draws_occur: bool
    draws_matter: bool


def study(forward: Forward, sample: Samples) -> None:
    """Leaves `forward` prepared for the model's habits, or refuses the model."""
    forward.release()
    require_no_collectives(forward.model)
    _learn_modes(forward, sample)
    _learn_caches(forward, sample)
    seen = observe(forward, sample)
    if seen.draws_matter:  # a library that is imported during the first pass may draw once
        seen = observe(forward, sample)
    forward.draws.occur, forward.draws.matter = seen.draws_occur, seen.draws_matter
    _require_no_cut_off_weights(forward, seen)
    forward.dependence = _dependence(forward, seen)
    forward.adopt(replace(forward.habits, written=forward.habits.written | seen.written))
    _learn_flags(forward, sample, seen)


def observe(forward: Forward, samples: Samples) -> Observation:
    with forward.draws.studying(forward.state.devices):
        return _observed(forward, samples)


def _observed(forward: Forward, samples: Samples) -> Observation:
    modules, trace = forward.state.modules, Trace(forward.model)
    forward.state.snapshot.restore()
    before = Snapshot(modules, thorough=True)
    try:
        with DrawWatch(forward.state.devices) as watch, trace:
            loss = forward.unchecked(samples).per_sample
        draws = watch.draws_occur, watch.draws_matter
        used = trace.ancestry(loss)
        weights, data = trace.steps(forward.selected), trace.steps(batches.tensors(samples.batch))
        old = {held.tensor for held in before.held}
        derived = [
            held
            for held in Snapshot(modules).held
            if held.tensor not in old or held.tensor in trace.originals
            if (sources := trace.ancestry(held.tensor)) & weights and not sources & data
        ]
        cut_off = [held for held in derived if _is_constant(held.tensor) and trace.steps([held.tensor]) & used]
        return Observation(
            loss.detach(),
            set(leaves(loss)),
            trace.flags_read,
            {*trace.originals, *before.overwritten()},
            before.moved_statistic(by_value=True),
            derived,
            cut_off and _reused(forward, samples, cut_off),
            [held for held in before.held if _is_constant(held.tensor) and trace.steps([held.tensor]) & used],
            *draws,
        )
    finally:
        trace.undo()
        before.restore()
        forward.adopt(forward.habits)


def observe_if_it_runs(forward: Forward, samples: Samples) -> Observation | None:
    try:
        return observe(forward, samples)
    except Exception as error:
        if is_machine_error(error):
            raise
        return None


def _is_constant(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.requires_grad


def _reused(forward: Forward, samples: Samples, stored: list[Held]) -> list[Held]:
    """What is computed afresh in every pass is a deliberate stop to the gradient, and no cache."""
    with Trace(forward.model) as second:
        forward.loss_fn(forward.model, batches.copied(samples.batch))
    second.undo()
    remaining = {held.tensor for held in Snapshot(forward.state.modules).held}
    return [held for held in stored if held.tensor in remaining and held.tensor not in second.originals]


def _learn_modes(forward: Forward, sample: Samples) -> None:
    modules = list(forward.model.modules())
    if not (any(module.training for module in modules) and overrides_modes(modules)):
        forward.adopt(Habits())
        return
    before, trace = Snapshot(modules, thorough=True), Trace(forward.model)
    flags = {parameter: parameter.requires_grad for parameter in forward.model.parameters()}
    try:
        with trace, own_eval_mode(modules):
            pass
    finally:
        trace.undo()
        before.restore()
        for parameter, requires_grad in flags.items():
            parameter.requires_grad_(requires_grad)
    own = Habits(has_own_modes=True, written=frozenset(trace.originals))
    forward.adopt(own)
    if own.written:
        # An adapter that merges into its base in eval mode gives the same loss, but its parameters get no gradient.
        merged = observe(forward, sample)
        forward.adopt(Habits())
        apart = observe_if_it_runs(forward, sample)
        if not (apart and apart.in_graph > merged.in_graph and _agree(apart.loss, merged.loss, 1000)):
            forward.adopt(own)


def _learn_caches(forward: Forward, sample: Samples) -> None:
    """A cache that was filled before the call would hide its weights, or bring along a graph that has been freed."""
    habits, groups = forward.habits, _possible_caches(forward)
    for group in groups:
        for by_deleting in (False, True):
            caches = [Cache(module, name, by_deleting) for module, name in group]
            forward.adopt(replace(habits, caches=(*habits.caches, *caches)))
            if seen := observe_if_it_runs(forward, sample):
                refilled = {(held.module, held.name) for held in seen.derived}
                habits = replace(habits, caches=(*habits.caches, *[c for c in caches if c[:2] in refilled]))
                if refilled.intersection(group):
                    break
    forward.adopt(habits)
    if groups and overrides_modes(forward.state.modules):
        made_by_forward = observe_if_it_runs(forward, sample)
        known = {held[:2] for held in made_by_forward.derived} if made_by_forward else set()
        forward.adopt(replace(habits, rebuilds_in_eval=True))
        seen = observe_if_it_runs(forward, sample)
        if not (seen and {held[:2] for held in seen.derived} - known):
            forward.adopt(habits)


def _possible_caches(forward: Forward) -> list[list[tuple[torch.nn.Module, str]]]:
    """The attributes that hold floats, with those of one name in modules of one class together."""
    selected = set(forward.selected)
    groups: dict[tuple[type, str], dict[tuple[torch.nn.Module, str], None]] = {}
    for module, name, tensor in forward.state.snapshot.held:
        has_statistics = name in ("running_mean", "running_var")
        if not tensor.is_floating_point() or has_statistics or isinstance(module, torch.jit.ScriptModule):
            continue
        if not selected.isdisjoint(module.parameters()):
            groups.setdefault((type(module), name), {})[module, name] = None
    return [list(groups[key]) for key in sorted(groups, key=str)]


def _require_no_cut_off_weights(forward: Forward, seen: Observation) -> None:
    for module, name, _ in [*seen.cut_off, *_stand_ins(forward, seen)]:
        raise Refusal(
            f"{type(module).__name__} keeps `{name}`, which it derived from selected parameters outside the graph, so "
            "their gradients would be missing. Derive it in each forward pass without torch.no_grad(), or leave "
            "those parameters out with `exclude`."
        )


def _stand_ins(forward: Forward, seen: Observation) -> Iterator[Held]:
    """A cache that cannot be emptied still shows: the loss uses it, and not its module's parameter of that shape."""
    unused = set(forward.selected) - seen.in_graph
    for held in seen.constants_used:
        module, name, tensor = held
        is_saved = name in module._buffers and name not in module._non_persistent_buffers_set
        own = list(module.parameters(recurse=False))
        if not is_saved and tensor.ndim and any(p in unused and p.shape == tensor.shape for p in own):
            yield held


def _dependence(forward: Forward, seen: Observation) -> str | None:
    if seen.moved_statistic:
        return f"the forward pass updates {seen.moved_statistic}"
    for module in forward.state.modules:
        origin = module._c._type().qualified_name() if isinstance(module, torch.jit.ScriptModule) else type(module)
        if any(package in str(origin) for package in _DYNAMICALLY_QUANTIZED):
            return "dynamic quantization takes its scales from the batch"
    return None


def _learn_flags(forward: Forward, sample: Samples, seen: Observation) -> None:
    """The engine changes `requires_grad` to save memory, which must not change the loss."""
    if seen.flags_read.isdisjoint(forward.state.flipped):
        return
    forward.adopt(replace(forward.habits, reads_requires_grad=True))
    if unfrozen := seen.flags_read.intersection(forward.state.flipped):
        loss = forward(sample).per_sample.detach()
        try:
            for parameter in unfrozen:
                parameter.requires_grad_(False)
            as_given = forward(sample).per_sample.detach()
        finally:
            for parameter in unfrozen:
                parameter.requires_grad_(True)
        if loss.isfinite().all() and not _agree(loss, as_given, 8):
            names = [name for name, parameter in forward.model.named_parameters() if parameter in unfrozen]
            raise Refusal(
                f"The loss depends on whether {listed(names)} requires grad, and it is frozen but selected. Unfreeze "
                "it, or leave it out of the selection."
            )


def _agree(first: Tensor, second: Tensor, roundings: int) -> bool:
    allowed = min(roundings * torch.finfo(first.dtype).eps, 0.05)
    return bool(((first - second).abs() <= allowed * first.abs()).all())
