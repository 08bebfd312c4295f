"""Puts a pipeline's steps in an order in which they can run."""

import graphlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from opserve_protos.wording import listed, numbered, shown, suggestion
from opserve_server.base.config.schema import StepConfig
from opserve_server.base.errors import StartupError


def order_steps(configs: Sequence[StepConfig], responses: Collection[str]) -> list[StepConfig]:
    """Steps with `name` and `after` filled in, from one reader to one response that follows them all."""
    steps = list(configs)
    if all(step.op != "reader" for step in steps):
        steps.insert(0, StepConfig(op="reader"))
    if all(step.op not in responses for step in steps):
        steps.append(StepConfig(op="response"))
    if [step.op for step in steps].count("reader") > 1 or steps[0].op != "reader" or steps[0].after:
        raise StartupError("a pipeline has one reader, as its first step")
    if sum(step.op in responses for step in steps) > 1:
        raise StartupError("a pipeline has one response")

    names = step_names(steps)
    after = {names[0]: ()} | {
        name: (before,) if step.after is None else step.after or (names[0],)
        for before, name, step in zip(names, names[1:], steps[1:], strict=False)
    }
    for name, earlier in after.items():
        for other in earlier:
            if other not in after:
                raise StartupError(
                    f"step {shown(name)} comes after {shown(other)}{suggestion(other, names)}, "
                    f"but the steps are {listed(names)}"
                )
    by_name = dict(zip(names, steps, strict=True))
    response = next(name for name in names if by_name[name].op in responses)
    ends = [name for name in names if name != response and all(name not in other for other in after.values())]
    if by_name[response].after is None and names[-1] == response:
        after[response] = tuple(name for name in names if name in ends or name in after[response])
    elif ends:
        raise StartupError(f"nothing comes after {listed(ends)}; every step must lead to the response")
    try:
        order = list(graphlib.TopologicalSorter(after).static_order())
    except graphlib.CycleError as cycle:
        raise StartupError(f"the steps form a cycle: {' -> '.join(cycle.args[1])}") from None
    return [replace(by_name[name], name=name, after=after[name]) for name in order]


def ancestors(steps: Sequence[StepConfig]) -> list[list[int]]:
    """For each of the ordered `steps`, the positions of all those that lead to it."""
    positions = {step.name: position for position, step in enumerate(steps)}
    found: list[list[int]] = []
    for step in steps:
        parents = [positions[name] for name in step.after or ()]
        found.append(sorted({*parents, *(earlier for parent in parents for earlier in found[parent])}))
    return found


def step_names(steps: Sequence[StepConfig]) -> list[str]:
    given = [step.name for step in steps if step.name]
    if repeated := {name for name in given if given.count(name) > 1}:
        raise StartupError(f"two steps are named {listed(repeated)}")
    if "queue" in given:
        raise StartupError('a step cannot be named "queue", which timings use')
    made = iter(numbered([step.op.rpartition(":")[2] for step in steps if not step.name], taken=given))
    return [step.name or next(made) for step in steps]
