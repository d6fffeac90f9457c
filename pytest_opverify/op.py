"""The operator under test, bound to one case."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.calls import Naming
from pytest_opverify.checks.distribution import check_random
from pytest_opverify.checks.explore.builder import Builder
from pytest_opverify.checks.explore.options import Options, parse_options
from pytest_opverify.checks.explore.run import explore
from pytest_opverify.checks.failure import Exhibit
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.check import check_gradient
from pytest_opverify.checks.outputs import Standard
from pytest_opverify.checks.tolerance.automatic import Conditions
from pytest_opverify.core.arguments import Arguments, Key, parse_keys
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.backend import Place
from pytest_opverify.core.case import Kernel
from pytest_opverify.core.data import Gen
from pytest_opverify.core.dtypes import Array, DType, in_precision_of, is_inexact
from pytest_opverify.core.errors import Mendable, Unsupported, UsageError, type_name, unknown
from pytest_opverify.core.invoke import Invoker
from pytest_opverify.core.modules import with_modules
from pytest_opverify.core.oracle import JUDGING, Oracle, parse_oracle
from pytest_opverify.core.run import CaseRun
from pytest_opverify.core.scope import Scope, TensorArray
from pytest_opverify.core.slots import Binding, as_held, check_call, parse_binding, run_function
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.core.trees import leaves, map_leaves, refuse_hidden_arrays

__tracebackhide__ = True

Slots = Mapping[str, str | Sequence[str] | None]


class Op:
    """The `op` fixture."""

    def __init__(
        self,
        run: CaseRun,
        gen: Gen,
        to_host: Callable[[Any], Any],
        vendor_tolerance: Callable[[], Tolerance | None],
        home_of: Callable[[Oracle], Place],
        explore: frozenset[str],
    ) -> None:
        """`explore` is what the whole run adds to the marker's."""
        self._explore = explore
        self.place = run.place
        self.dtype = gen.dtype
        self._run, self._gen, self._to_host = run, gen, to_host
        self._vendor_tolerance, self._home_of = vendor_tolerance, home_of
        self._judge_by(run.case.oracle)
        run.has_op = True

    def _judge_by(self, oracle: Oracle) -> None:
        run, backend, self._oracle = self._run, self.place._backend, oracle
        case = (
            run.case if oracle is run.case.oracle else dataclasses.replace(run.case, oracle=oracle)
        )
        self._parameters = case.parameters
        home = None if oracle.ref is None else self._home_of(oracle)
        case, state = with_modules(case, home or self.place)
        self._invoker = Invoker(run, case.mode, case)
        flushes = backend.flushes_on(self.place)
        standard = Standard(
            case.title,
            Conditions(self.dtype, case.allow_tf32, flushes, backend.held_dtype),
            oracle.out_dtypes,
            oracle.tolerance or self._vendor_tolerance(),
            self._output_name(),
            oracle.any_ties,
        )
        self._subject = Subject(self._invoker, standard, self._to_host, home, state)

    def using(self, **options: Any) -> Op:
        """The same operator with other judging options of the marker. None removes one."""
        for name in options:
            if name not in JUDGING:
                raise unknown("option of op.using", name, JUDGING)
        other = copy.copy(self)
        other._judge_by(parse_oracle({**self._oracle.options, **options}))
        return other

    def _for(self, kernel: Kernel, oracle: Oracle, dtypes: Iterable[DType]) -> Op:
        """For a replayed call, whose kernel is known only now. Its arrays keep these dtypes."""
        self._gen._chosen.update(dtypes)
        self._run.case = dataclasses.replace(self._run.case, kernel=kernel)
        other = copy.copy(self)
        other._judge_by(oracle)
        return other

    def __repr__(self) -> str:
        return f"<op {self._subject.title}>"

    def __call__(self, /, *args: Any, **attrs: Any) -> Any:
        """Run the operator on the place: NumPy arrays in, NumPy arrays out."""
        with self._run.checking():
            subject, arguments = self._call(args, attrs)
            with self._naming(arguments):
                result = subject.invoker.invoke(arguments)
            inputs, dtypes = (arguments.args, arguments.attrs), self._invoker.dtypes_of(arguments)
            self._run.computed([result, self._written(arguments)], dtypes, inputs)
            return result

    def check(self, /, *args: Any, expect: Any = None, **attrs: Any) -> None:
        """Run the operator and compare with `expect`, else the case's `ref`, else the CPU."""
        with self._run.checking():
            subject, arguments = self._call(args, attrs)
            with self._naming(arguments):
                subject.check(subject.with_state(arguments), expect)

    def check_grad(
        self,
        /,
        *args: Any,
        no_grad: object = (),
        backward: Callable[..., Any] | None = None,
        grad_output: Any = None,
        expect: Any = None,
        **attrs: Any,
    ) -> None:
        """Verify the gradient of each floating input and parameter against the reference's.

        Args:
            no_grad: Arguments to leave out, by position or name.
            backward: Your own `backward(grad_output, *args, **attrs)`, which takes tensors and
                returns the inputs' gradients. By default the framework differentiates.
            grad_output: The incoming gradient. By default it is random, or with `expect` all ones.
            expect: The gradients to compare with, in place of the reference's.
        """
        with self._run.checking():
            left_out = parse_keys("op.check_grad: no_grad", no_grad)
            subject, arguments = self._host_call(args, attrs)
            stated = subject.to_host((grad_output, expect))
            wanted = arguments.floating_but(left_out)
            try:
                with self._naming(arguments, wanted=wanted, backward=backward):
                    check_gradient(subject, arguments, left_out, _callable(backward), *stated)
            except Mendable as reason:
                self._run.mendable.append(f"the gradient cannot be checked: {reason}.")
            except Unsupported as reason:
                self._run.gap = ("uncompared", f"the gradient cannot be checked: {reason}")

    def check_random(self, /, *args: Any, **attrs: Any) -> None:
        """Verify that the operator draws from the same distribution as the case's `ref`."""
        with self._run.checking():
            subject, arguments = self._host_call(args, attrs)
            with self._naming(arguments):
                check_random(subject, arguments)

    def explore(
        self,
        /,
        *args: Any,
        domain: object = None,
        skip: object = (),
        only: object = None,
        budget: int | None = None,
        backward: Callable[..., Any] | None = None,
        **attrs: Any,
    ) -> None:
        """Derive edge cases from one example call, check each, and shrink those that fail.

        Args:
            domain: `(low, high)` for the values of every argument, or a dict of such ranges by
                position or name. `None` for an argument keeps the example's values.
            skip: Families, or the groups "sizes", "layouts", "values" and "wide", to turn off.
            only: The families to keep.
            budget: The most samples to run. By default 300, with few sizes where each is compiled.
            backward: As for `check_grad`.
        """
        with self._run.checking():
            subject, example = self._host_call(args, attrs)
            options = self._options(example, domain, skip, only, budget, backward)
            self._explore_with(subject, example, options)

    def explore_from(self, build: Callable[..., Any], /, **choices: Any) -> None:
        """Check calls whose inputs have a structure, and shrink the parameters of those that fail.

        Args:
            build: `build(gen, **parameters)` returns a tuple of arguments, or a dict of them by
                name. A parameter with an integer default is a length to explore.
            choices: For a parameter, the only values that it takes: a list, a range or one value.
                `skip`, `only`, `budget` and `backward` are as for `explore`, unless `build` has
                such a parameter.
        """
        with self._run.checking():
            builder = Builder(build, choices, self._gen._for, lambda *c: self._host_call(*c)[1])
            example = builder.sample("example", builder.base).arguments
            options = self._options(example, **builder.options)
            self._explore_with(self._subject, example, options, builder)

    def _explore_in_catalog(
        self, args: tuple[Any, ...], attrs: dict[str, Any], no_grad: Sequence[Key], **given: Any
    ) -> None:
        """`explore` has no `no_grad`: that keyword is the operator's."""
        with self._run.checking():
            subject, example = self._host_call(args, attrs)
            options = self._options(example, **given)
            options = dataclasses.replace(options, no_grad=no_grad, is_of_catalog=True)
            self._explore_with(subject, example, options)

    def _explore_with(
        self, subject: Subject, example: Arguments, options: Options, builder: Builder | None = None
    ) -> None:
        with self._naming(example):
            explore(subject, example, options, builder)

    def _naming(self, arguments: Arguments, **more: Any) -> Naming:
        subject, in_place = self._subject, None
        if self._run.keeps_calls:
            with contextlib.suppress(UsageError):  # The check will say so.
                in_place = subject.in_place(subject.on_host(arguments))
        return Naming(self._run, Exhibit(arguments, in_place=in_place, **more), subject.on_host)

    def _options(
        self,
        example: Arguments,
        domain: object = None,
        skip: object = (),
        only: object = None,
        budget: object = None,
        backward: Any = None,
    ) -> Options:
        more = self._explore | self._oracle.explore
        return parse_options(example, more, domain, skip, only, budget, _callable(backward))

    def run(
        self,
        scope: Scope,
        inputs: Slots | None = None,
        outputs: Slots | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Run the operator on variables of `scope`, and leave its outputs there."""
        with self._run.checking():
            if not isinstance(scope, Scope):
                raise UsageError(
                    f"op.run takes the `scope` fixture or a child of it, not a {type_name(scope)}."
                )
            if attrs is not None and not isinstance(attrs, Mapping):
                raise UsageError(f"op.run: attrs is a dict from name to value, not {attrs!r}.")
            bindings = parse_binding("input", inputs), parse_binding("output", outputs)
            self._run_on(scope, *bindings, attrs or {})
            scope._note_call(*(leaves(binding) for binding in bindings))

    def _run_on(
        self, scope: Scope, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]
    ) -> None:
        invoker, kernel, call = self._invoker, self._invoker.kernel, (inputs, outputs, attrs)
        self._run.used_a_scope = True
        if self._run.keeps_calls:
            self._run.last_call = Arguments((), {**_read(scope, inputs), **attrs})
        if kernel.slots is not None:
            check_call(kernel.slots, scope, *call)
            invoker.counted(kernel.slots.run, scope, invoker.mode, *call, by_slots=True)
        else:
            names = (invoker.case.operator, kernel.function, invoker.bound())
            invoker.counted(run_function, *names, invoker.call, scope, *call)

    def _call(self, args: tuple[Any, ...], attrs: dict[str, Any]) -> tuple[Subject, Arguments]:
        """The kernel and the reference get the same numbers: those that the kernel can hold."""
        arguments = Arguments(args, attrs, self._parameters).mapped(self._round)
        if slots := self._invoker.kernel.called_slots:
            arguments = dataclasses.replace(arguments, attrs=as_held(slots, arguments.attrs))
        return self._subject.with_sequences(arguments)

    def _written(self, arguments: Arguments) -> list[Array]:
        """The test's own tensors that the operator is declared to write to, as they are now."""
        is_tensor = self.place._backend.is_tensor

        def is_own(leaf: Any) -> bool:
            return is_tensor(leaf) and not isinstance(leaf, (np.ndarray, np.generic))

        if arguments.is_plain or not any(map(is_own, leaves((arguments.args, arguments.attrs)))):
            return []
        # Each as an array that holds it, so that only those which are asked for are read.
        boxed = arguments.mapped(lambda leaf: _boxed(leaf) if is_own(leaf) else leaf)
        boxes = (boxed.arrays[index] for index in self._subject.in_place(boxed))
        return [self._subject.to_host(box.item()[0]) for box in boxes if box.dtype.hasobject]

    def _host_call(self, args: tuple[Any, ...], attrs: dict[str, Any]) -> tuple[Subject, Arguments]:
        subject, arguments = self._call(args, attrs)
        return subject, subject.on_host(arguments)

    def _round(self, leaf: Any) -> Any:
        refuse_hidden_arrays(leaf)
        if not isinstance(leaf, np.ndarray) or not is_inexact(leaf.dtype):
            return leaf
        if leaf.dtype is self.dtype:
            return leaf
        is_chosen = leaf.dtype in self._gen._chosen
        dtype = leaf.dtype if is_chosen else in_precision_of(leaf.dtype, self.dtype)
        return rounded(leaf, self.place._backend.held_dtype(dtype))

    def _output_name(self) -> str:
        kernel = self._invoker.kernel
        if kernel.function is None and kernel.slots is not None:
            names = [s.name for s in kernel.slots.outputs if s.required or s.on_demand]
            if len(names) == 1:
                return names[0]
        return "output"


def _read(scope: Scope, slots: Binding) -> dict[str, Any]:
    """The variables by slot. One that cannot be read is left for the run to complain about."""

    def value(name: str) -> Any:
        with contextlib.suppress(Exception):
            found = scope[name]
            return list(found) if isinstance(found, TensorArray) else found

    return {slot: map_leaves(names, value) for slot, names in slots.items()}


def _boxed(tensor: Any) -> Array:
    box = np.empty((), object)
    box[()] = [tensor]
    return box


def _callable(backward: Any) -> Callable[..., Any] | None:
    if backward is not None and not callable(backward):
        raise UsageError(
            f"backward is a function of the incoming gradient and the arguments, not {backward!r}."
        )
    return backward  # type: ignore[no-any-return]
