"""ExecuTorch's .pte: a program. Only its constants and the specs of its inputs are read.

The FlatBuffer's tables, with the indexes of the fields that are used:

    Program            0 version, 1 execution_plan, 2 constant_buffer, 4 segments, 5 constant_segment,
                       6 mutable_data_segments, 7 named_data
    ExecutionPlan      0 name, 2 values, 3 inputs
    EValue             0 the kind of value, 1 the value
    Tensor             0 scalar_type, 1 storage_offset, 2 sizes, 3 dim_order, 5 data_buffer_idx, 6 allocation_info,
                       7 layout, 8 shape_dynamism, 9 extra_tensor_info
    ExtraTensorInfo    0 mutable_data_segments_idx, 1 fully_qualified_name, 2 location
    SubsegmentOffsets  0 segment_index, 1 offsets
    Buffer             0 storage
"""

from itertools import pairwise
from pathlib import Path

from narrowfloat.checkpoints.containers import executorch
from narrowfloat.checkpoints.containers.executorch import MappedFile, Span
from narrowfloat.checkpoints.containers.flatbuffer import Table
from narrowfloat.checkpoints.containers.interface import File, Tensor, TensorSpec

_TENSOR = 5  # among the kinds of value
_SPARSE = 1  # among the layouts
_EMBEDDED, _EXTERNAL = 0, 1
_DYNAMISM = {0: "", 1: " (upper bound)", 2: " (any shape)"}
_MAX_METHOD_NAME = 1024  # every input's name repeats it


def read(path: Path) -> File:
    """Memory-maps a program, and checks that every constant lies within its buffer."""
    file = MappedFile(path, ".pte")
    file_bytes = len(file.mapped)
    # The program's size, where the data starts and, in newer files, the data's size. Without data there is no header.
    header_bytes, data_start, *rest = file.header(b"eh00", 2) or (file_bytes, 0)
    area = Span(data_start, rest[0] if rest else max(file_bytes - data_start, 0)) if data_start else Span(0, 0)
    root = file.root(header_bytes)
    program = _Program(file, root, file.segments(root.tables(4), header_bytes, area))
    for plan in root.tables(1):
        program.add_method(plan)
    return File(executorch.in_stored_order(program.tensors), {}, program.inputs, program.external)


class _Program:
    """Collects the inputs and constants of a program's methods, which may share constants."""

    def __init__(self, file: MappedFile, root: Table, segments: list[Span]) -> None:
        self.tensors = file.named_data(root.tables(7), segments, layouts=False)
        self.inputs: dict[str, TensorSpec] = {}
        self.external: dict[str, TensorSpec] = {}
        self._file, self._methods = file, set[str]()
        self._views: dict[str, dict[object, int]] = {}
        self._mutable = [self._divide(table, segments) for table in root.tables(6)]
        inline = [Span(*buffer.vector(0)) for buffer in root.tables(2)]
        in_segment = self._divide(table, segments) if (table := root.table(5)) else []
        if inline and in_segment:
            raise file.error("it has both a constant_buffer and a constant_segment")
        file.check_no_overlap(inline, "buffer")
        self._constants = inline or in_segment

    def _divide(self, table: Table, segments: list[Span]) -> list[Span]:
        """Returns the buffers of a `SubsegmentOffsets`. Sizes are not stored, so each ends where the next begins."""
        if not (offsets := table.integers(1, "Q")):
            return []
        start, n_bytes = self._file.pick(segments, table.integer(0, "I"), "a list of buffers", "segment")
        if max(offsets) > n_bytes:
            raise self._file.error(f"a buffer starts at byte {max(offsets):,} of a segment of {n_bytes:,}")
        ends = dict(pairwise([*sorted(set(offsets)), n_bytes]))
        return [Span(start + offset, ends[offset] - offset) for offset in offsets]

    def add_method(self, plan: Table) -> None:
        method, error = plan.string(0), self._file.error
        if len(method) > _MAX_METHOD_NAME:
            raise error(f"a method's name has {len(method):,} characters, and the limit is {_MAX_METHOD_NAME:,}")
        if method in self._methods:
            raise error(f"the method name {method!r} is used twice")
        self._methods.add(method)
        values = [value.table(1) if value.integer(0, "B") == _TENSOR else None for value in plan.tables(2)]
        for tensor in filter(None, values):
            self._add_constant(tensor)
        for position, index in enumerate(plan.integers(3, "i", limit=len(values))):
            name = f"{method}:{position}"
            if not 0 <= index < len(values):
                raise error(f"input {name!r} is value {index:,}, but there are {len(values):,}")
            if argument := values[index]:
                if (dynamism := argument.integer(8, "b")) not in _DYNAMISM:
                    raise error(f"input {name!r} has the unknown shape_dynamism {dynamism}")
                self.inputs[name + _DYNAMISM[dynamism]] = self._file.layout(name, argument, sizes_field=2)[0]

    def _add_constant(self, tensor: Table) -> None:
        """Records `tensor` if its values (initial values, if it is mutable) are stored here or in a .ptd."""
        file, index = self._file, tensor.integer(5, "I")
        extra = tensor.table(9)
        group, name, location = (extra.integer(0, "Q"), extra.string(1), extra.integer(2, "b")) if extra else (0, "", 0)
        if location == _EMBEDDED and not index:
            return
        mutable = tensor.table(6) is not None
        label = name or (f"mutable:{group}:{index}" if mutable else f"constant:{index}")
        spec, order = file.layout(label, tensor, sizes_field=2)
        if tensor.integer(1, "i") or tensor.integer(7, "b") == _SPARSE:
            raise file.error(f"tensor {label!r} has a storage offset or is sparse, which is not supported")
        if location != _EMBEDDED:
            if location != _EXTERNAL or not name:
                raise file.error(f"tensor {label!r} is stored elsewhere, and the program does not say where")
            if self.external.setdefault(name, spec) != spec:
                raise file.error(f"the name {name!r} is used twice, for different tensors")
            return

        buffers = (self._mutable[group] if group < len(self._mutable) else []) if mutable else self._constants
        start, n_bytes = file.pick(buffers, index, f"tensor {label!r}", "buffer")
        if spec.nbytes > n_bytes:
            raise file.error(f"tensor {label!r} takes {spec.nbytes:,} bytes, but its buffer has {n_bytes:,}")
        if not name:  # Constants with equal bytes share a buffer, whatever their dtypes and shapes.
            views = self._views.setdefault(label, {})
            view = views.setdefault((spec, order), len(views))
            name = f"{label}.{view}" if view else label
        known = self.tensors.setdefault(name, Tensor(spec, file.mapped, start, order))
        if (known.spec, known.start, known.order) != (spec, start, order):
            raise file.error(f"the name {name!r} is used twice, for different tensors")
