"""A framework as the checks see it: `Backend`, its `Place`s, and its optional abilities.

A backend must only find its devices and copy arrays to and from them. Each further ability is a
protocol that it may inherit. The built-in backends use nothing that a vendor's cannot.
docs/backends.md is the manual for this module.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import platform
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pytest_opverify.core.current import current, of_the_test
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.errors import WrongPlaceError, type_name
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True

Offsets = Sequence[Sequence[int]]
"""Where the sequences begin that lie along a tensor's first axis, for each level of nesting."""


@dataclass(frozen=True)
class Place:
    """One device of one backend. Under `--op-redirect` it is the device really in use.

    It is a value. What happens on it is told to the run of the case that is going on.
    """

    backend: str
    kind: str
    index: int
    native: Any = field(compare=False)
    """The framework's own device object."""
    _backend: Backend = field(compare=False, repr=False)
    allow_tf32: bool = field(compare=False, repr=False, default=False)
    """Whether the case asks for TF32 and other reduced precision."""

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    def tensor(self, array: Any) -> Any:
        """A copy of `array` on this place, in the same dtype."""
        array = np.asarray(array)
        if run := current():
            run.sent(array)
        return self._backend.to_tensor(array, self)

    def numpy(self, tensor: Any) -> Any:
        """A tensor on this place as a NumPy array; lists, tuples and dicts keep their form."""
        return map_leaves(tensor, self._read)

    # For backends: what the running case asks for, and what they tell it.

    @property
    def allow_fallback(self) -> bool:
        run = current()
        return run is not None and bool(run.case.allow_fallback)

    @property
    def case_dtype(self) -> DType | None:
        run = current()
        return None if run is None else run.case.dtype

    @property
    def measures_coverage(self) -> bool:
        """If not, nobody reads `report_kernels`."""
        run = current()
        return run is not None and run.place is self and bool(run.kernels.is_on)

    @property
    def is_inside_check(self) -> bool:
        """Whether a check or a trial of the device is calling, and not the test itself."""
        return of_the_test() is None

    def add_doubt(self, reason: str) -> None:
        """Nothing shows that the case runs on its place and in its mode, so it is `unchecked`."""
        if run := current():
            run.doubts.add(reason)

    def remove_doubt(self, reason: str) -> None:
        if run := current():
            run.doubts.discard(reason)

    def report_kernels(self, names: Collection[str], helpers: Collection[str] = ()) -> None:
        """The last call ran these. Only one that is no helper can take the operator's place."""
        if run := current():
            run.kernels.really_ran(names, helpers)

    def report_stray(self, found: object) -> None:
        """A result lies on the device `found`, which is a fallback."""
        self._report(f"a result lies on {found}, not on {self}", is_stray=True)

    def report_fallback(self, what: str) -> None:
        """`what` happened on another device. Raises unless the case allows that."""
        self._report(what, is_stray=False)

    def _report(self, what: str, is_stray: bool) -> None:
        run = current()
        if run is None:
            raise WrongPlaceError(f"{self.backend} fell back: {what}.")
        run.fell_back(what, is_stray)

    def _cpu(self) -> Place:
        """That of the same backend, for references."""
        return Place(self.backend, "cpu", 0, self._backend.device("cpu", 0), self._backend)

    def _seed(self, seed: int) -> None:
        backend: Any = self._backend
        # By its class, since Python 3.11 tests an instance against a protocol 30 times as slowly.
        if issubclass(type(backend), SupportsSeeding):
            backend.seed_generator(seed, self)

    def _watched(self) -> contextlib.AbstractContextManager[object]:
        """Reports the fallbacks that happen inside it."""
        if self.kind == "cpu" or not isinstance(self._backend, SupportsFallbackWatch):
            return contextlib.nullcontext()
        return Watch(self._backend.watch_fallback(self))

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """For work that belongs on the CPU: an inner watch that keeps its findings to itself."""
        run = current()
        if self.kind == "cpu" or run is None:
            yield
            return
        with run.aside(), self._watched():
            yield

    def _read(self, tensor: Any, copies: bool = True) -> Array:
        """Without `copies`, the array may share the tensor's memory."""
        if self._backend.is_tensor(tensor):
            shared = None if copies else self._backend.shared_array(tensor, self)
            array = self._backend.to_numpy(tensor, self) if shared is None else shared
            if run := current():
                run.read(array, is_shown=copies)
            return array
        if isinstance(tensor, (np.ndarray, np.generic)):
            self._report_host_result()
            return np.array(tensor)
        raise TypeError(
            f"place.numpy takes a tensor of the {self.backend} backend, not a {type_name(tensor)}."
        )

    def _report_host_result(self) -> None:
        if self.kind != "cpu":
            what = f"a result is a NumPy array on the host, not a {self.backend} tensor on {self}"
            self._report(what, is_stray=True)


class Backend(abc.ABC):
    """Subclass this, and return an instance from the `pytest_opverify_backends` hook.

    It is a base class and not a Protocol so that a later release can add methods with defaults.
    Creating an instance must not import the framework: `load` does, once a case needs it.
    """

    name: str
    """Lower-case letters, digits and underscores. It begins each test id."""
    package: str | None = None
    """The framework's import name. Callables from it belong to this backend."""
    modes: tuple[str, ...] = (EAGER,)
    """The first is for a case that names none."""
    usual_dtypes: tuple[str, ...] = ("float32", "float64")
    """For a case that names no dtypes, on an operator that declares none."""

    other_needed_packages: tuple[str, ...] = ()
    """Without these it counts as not installed."""

    other_owned_packages: tuple[str, ...] = ()
    """Callables from these belong to it too."""

    kinds_need_load = False
    """`extra_kinds` works only after `load`."""

    listed_kinds: tuple[str, ...] = ()
    """Further kinds that `--op-list` shows even where they are absent."""

    plugin_kinds: tuple[str, ...] = ()
    """Kinds from well-known device plugins. Naming an absent one is a skip, and not a typo."""

    reports_every_fallback = False
    """If not, a dtype that `operator_dtypes` leaves out for a device counts as a fallback."""

    has_immutable_tensors = False
    """No kernel can write to a tensor, so inputs need not be read back."""

    has_negative_strides = False
    """`view` takes them, so `op.explore` also tries reversed inputs."""

    flushes_subnormals = False

    compiles_each_shape = False
    """Also in its first mode, so `op.explore` tries fewer sizes."""

    conjugates_gradients = False
    """Its complex gradients are the conjugates of torch's and Paddle's."""

    def load(self) -> str:
        """Import the framework and return its version."""
        if self.package is None:
            return ""
        return str(getattr(importlib.import_module(self.package), "__version__", ""))

    def extra_kinds(self) -> Iterable[str]:
        """Kinds of place beyond cpu, gpu and xpu."""
        return ()

    @abc.abstractmethod
    def device(self, kind: str, index: int) -> Any:
        """The framework's device object. Raises `PlaceUnavailable` with the reason if absent."""

    def device_count(self, kind: str) -> int:
        """How many devices of a kind that is present xdist workers may spread over."""
        return 1

    def device_name(self, place: Place) -> str:
        """The real device behind `place`, for the header and the summary."""
        return cpu_name() if place.kind == "cpu" else str(place.native)

    @abc.abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abc.abstractmethod
    def to_tensor(self, array: Array, place: Place) -> Any:
        """A copy of `array` on `place`, with the same shape and dtype."""

    @abc.abstractmethod
    def to_numpy(self, tensor: Any, place: Place) -> Array:
        """A finished copy of `tensor` on the host.

        For a tensor that is not on `place`, call `place.report_fallback` first, or raise.
        """

    def operator(self, name: str) -> Callable[..., Any] | None:
        """The framework's own operator of that name, if it has one."""
        return None

    def operator_names(self) -> Iterable[str]:
        """The names that are offered as near matches for an unknown one."""
        return ()

    def place_dtypes(self, place: Place) -> Iterable[object]:
        """The dtypes that `place` computes in. Groups such as "floating" are drawn from them."""
        return self.usual_dtypes

    def operator_dtypes(
        self, op: str | Callable[..., Any], place: Place
    ) -> Iterable[object] | None:
        """The dtypes in which `op` has a kernel on `place`, or None if that is not known."""
        return None

    def activate(self, place: Place, mode: str) -> contextlib.AbstractContextManager[object]:
        """Make `place` and `mode` current for one case, and undo whatever the case changed."""
        return contextlib.nullcontext()

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: Place,
        mode: str,
    ) -> Any:
        """Run `function` on `place` in `mode`, from NumPy arguments to NumPy results."""

        def send(leaf: Any) -> Any:
            return self.to_tensor(leaf, place) if isinstance(leaf, np.ndarray) else leaf

        return map_leaves(
            function(*map_leaves(args, send), **map_leaves(kwargs, send)),
            lambda leaf: self.to_numpy(leaf, place) if self.is_tensor(leaf) else leaf,
        )

    def view(
        self,
        tensor: Any,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        place: Place,
    ) -> Any:
        """A view into the flat `tensor` that shares its memory, or None if there is no such thing.

        The strides and the offset count elements. `op.explore` makes its layouts with this.
        """
        return None

    def strides_of(self, value: Any, place: Place) -> tuple[tuple[int, ...], int] | None:
        """The strides and offset, in elements, with which a kernel gets a tensor or an array.

        None stands for a packed one. A failure names them, and saves them.
        """
        return None

    def script(self, place: Place) -> str:
        """The Python source by which a script of `reproduce` reaches `place` without us."""
        return ""

    def shared_array(self, tensor: Any, place: Place) -> Array | None:
        """What `to_numpy` would give, without the copy, if `tensor` is on `place` and the host."""
        return None

    def offsets_of(self, tensor: Any) -> Offsets:
        """Those that `tensor` carries beside its values, as Paddle's LoD. Most have none."""
        return ()

    def set_offsets(self, tensor: Any, offsets: Offsets) -> None:
        """Give a tensor from `to_tensor`, or in a store, what `offsets_of` found on another."""
        raise NotImplementedError

    def held_dtype(self, dtype: DType) -> DType:
        """The dtype in which the framework, as it is set up now, holds values of `dtype`."""
        return dtype

    def in_full_width(self) -> contextlib.AbstractContextManager[object]:
        """For a reference that uses the framework: inside, float64 is real."""
        return contextlib.nullcontext()

    def flushes_on(self, place: Place) -> bool:
        """Whether right kernels on `place` may treat subnormal numbers as zero."""
        return self.flushes_subnormals

    def carries_gradient(self, output: Any) -> bool:
        """False for an output, inside `differentiate`, that is marked as having no gradient."""
        return True

    def why_unsupported(self, op: Any, place: Place) -> str:
        """Why `op` makes no sense on this place, if it does not."""
        return ""

    def bind_function(
        self, function: Callable[..., Any], place: Place, mode: str
    ) -> Callable[..., Any]:
        """`function` as it runs on the framework's tensors, on `place` and in `mode`."""
        return function

    def poison_new_tensors(
        self, place: Place, size: int
    ) -> contextlib.AbstractContextManager[object] | None:
        """A context in which unwritten tensors hold NaN, or the largest value of another dtype.

        It surrounds a further run of a check's kernel, never the first. `size` is the bytes of the
        smallest output.
        """
        return None

    def registration_check(
        self, function: Callable[..., Any], place: Place
    ) -> Callable[..., str] | None:
        """For an operator that declares to the framework what it does, a check of that.

        The check takes the operator's arguments, and says what is wrong, or returns "".
        """
        return None

    def unittest_attributes(self, place: Place, dtype: DType) -> dict[str, Any]:
        """What a marked `unittest.TestCase` finds on `self`."""
        return {"place": place, "dtype": dtype, "in_type": dtype.type, "in_type_str": dtype.name}


@runtime_checkable
class SupportsGradients(Protocol):
    """The framework differentiates, so `op.check_grad` needs no `backward=`."""

    @abc.abstractmethod
    def differentiate(
        self,
        forward: Callable[..., list[Any]],
        inputs: list[Any],
        incoming: list[Any],
        place: Place,
    ) -> list[Any]:
        """The gradient of each input, or None, given that of each output of `forward(*inputs)`."""


@runtime_checkable
class SupportsFallbackWatch(Protocol):
    """The framework may hand a device's work to the CPU, and that can be observed."""

    @abc.abstractmethod
    def watch_fallback(self, place: Place) -> contextlib.AbstractContextManager[object]:
        """Calls `place.report_fallback` for the fallbacks inside it, at the latest as it ends.

        Watches nest, and only the innermost reports a fallback.
        """


@runtime_checkable
class SupportsKernelRegistry(Protocol):
    """The framework lists its kernels, which are what the coverage counts."""

    @abc.abstractmethod
    def registered_kernels(self, place: Place) -> Mapping[str, Iterable[object] | None]:
        """The dtypes of each kernel, or "any". The name of a gradient's ends in `_grad`."""

    @abc.abstractmethod
    def kernel_name(self, op: Any) -> str:
        """What the registry calls a name, a callable, a model or a slot operator. Or nothing."""


@runtime_checkable
class SupportsSeeding(Protocol):
    """The framework has a global random generator, which each case seeds."""

    @abc.abstractmethod
    def seed_generator(self, seed: int, place: Place) -> None:
        """`seed` is below 2**32."""

    @abc.abstractmethod
    def random_tensor(self, size: int, place: Place) -> Any:
        """Values from that generator, by which the contract suite sees that the seed works."""


@runtime_checkable
class SupportsScopes(Protocol):
    """The framework has scopes of its own, which then hold the variables of `scope`."""

    @abc.abstractmethod
    def new_store(self, place: Place) -> Store:
        """An empty one."""


class Store(Protocol):
    """The variables of one scope, without its ancestors', in the framework's own form."""

    @property
    def native(self) -> Any: ...

    def child(self) -> Store: ...

    def names(self) -> list[str]: ...

    def is_array(self, name: str) -> bool:
        """Whether the variable is a tensor array."""

    def get(self, name: str) -> Any:
        """The tensor, or for a tensor array a live list of tensors."""

    def set(self, name: str, tensor: Any) -> None: ...

    def set_array(self, name: str, tensors: list[Any]) -> None: ...

    def erase(self, name: str) -> None: ...

    def pack(self, array: Array) -> Any:
        """A copy of `array` on the place, in the form that `set` takes."""

    def unpack(self, tensor: Any, name: str) -> Array:
        """A copy on the host. `name` is for error messages."""


class DictStore:
    """The store of a framework that has no scopes of its own."""

    def __init__(self, place: Place) -> None:
        self.native: dict[str, Any] = {}
        self._place = place

    def child(self) -> Store:
        return DictStore(self._place)

    def names(self) -> list[str]:
        return list(self.native)

    def is_array(self, name: str) -> bool:
        return isinstance(self.native[name], list)

    def get(self, name: str) -> Any:
        return self.native[name]

    def set(self, name: str, tensor: Any) -> None:
        self.native[name] = tensor

    def set_array(self, name: str, tensors: list[Any]) -> None:
        self.native[name] = tensors

    def erase(self, name: str) -> None:
        del self.native[name]

    def pack(self, array: Array) -> Any:
        return self._place._backend.to_tensor(array, self._place)

    def unpack(self, tensor: Any, name: str) -> Array:
        return self._place._backend.to_numpy(tensor, self._place)


def new_store_on(place: Place) -> Store:
    backend = place._backend
    return backend.new_store(place) if isinstance(backend, SupportsScopes) else DictStore(place)


def kernel_name_of(backend: Backend, op: Any) -> str:
    """Without a registry, each operator is a kernel of its own name."""
    if isinstance(backend, SupportsKernelRegistry):
        return backend.kernel_name(op)
    if isinstance(op, str):
        return op
    name = str(getattr(op, "__name__", ""))
    return name if name and backend.operator(name) is op else ""


def kernels_on(place: Place) -> Mapping[str, Iterable[object] | None]:
    backend = place._backend
    if isinstance(backend, SupportsKernelRegistry):
        return backend.registered_kernels(place)
    return {name: backend.operator_dtypes(name, place) for name in backend.operator_names()}


@dataclass(frozen=True)
class Watch:
    """A watch reports as it ends, and pytest would show contextlib's source as the culprit."""

    inner: contextlib.AbstractContextManager[object]

    def __enter__(self) -> None:
        self.inner.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        try:
            return self.inner.__exit__(*error)
        except WrongPlaceError as fallback:
            raise fallback.with_traceback(None) from error[1]


@functools.cache
def cpu_name() -> str:
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text(errors="replace")
        if model := re.search(r"^model name\s*:\s*(\S.*)", text, re.MULTILINE):
            return model[1]
    return f"{platform.machine()} CPU".strip()
