"""Programs that the executorch package exports: read by us, run on our .ptd, and damaged."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, schema, to_edge
from executorch.exir._serialize._flatbuffer_program import _program_to_flatbuffer
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.extension.pybindings.portable_lib import _load_for_executorch
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowfloat as nf
from narrowfloat.checkpoints.containers import ptd
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.checkpoints.containers.pte import read

WEIGHT = (torch.arange(12.0).reshape(3, 4) - 5).to(torch.float8_e4m3fn)
FILTER = torch.arange(24.0).reshape(2, 3, 2, 2).to(memory_format=torch.channels_last)
INPUTS = {"forward:0": TensorSpec("F8_E4M3", (2, 4)), "forward:2": TensorSpec("F8_E5M2", (3,))}


class Widen(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.ParameterDict({"weight": torch.nn.Parameter(WEIGHT, requires_grad=False)})
        self.filter = torch.nn.Parameter(FILTER)

    def forward(self, x, unused, y):
        return x.float() @ self.layer.weight.float().T + y.float(), self.filter.relu()


class Accumulate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([7.0, 8.0]))
        self.register_buffer("row", torch.tensor([1.0, 2.0]))
        self.register_buffer("column", torch.tensor([[1.0], [2.0]]))  # the same bytes

    def forward(self, x):
        self.total.add_(self.row)
        return x @ self.column


class Shift(torch.nn.Module):
    """ExecuTorch's portable kernels do no arithmetic in FP8, but can look rows of it up."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", WEIGHT)
        self.register_buffer("bias", torch.zeros(3))

    def forward(self, x):
        return x + self.bias, torch.nn.functional.embedding(x, self.weight)


def export(methods, **config):
    edge = to_edge(methods, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    return edge.to_executorch(ExecutorchBackendConfig(**config))


@pytest.fixture(scope="module")
def widen():
    return torch.export.export(Widen(), (torch.ones(2, 4).to(WEIGHT.dtype), 1, torch.ones(3).to(torch.float8_e5m2)))


@pytest.fixture(scope="module")
def embedded(widen):
    return export(widen)


@pytest.fixture(scope="module")
def external(widen, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("external"), export(widen, external_constants=lambda node: "weights")
    (folder / "model.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(folder)
    return folder


@pytest.fixture(scope="module")
def stateful():
    method = torch.export.export(Accumulate(), (torch.ones(4, 2),), dynamic_shapes=[{0: torch.export.Dim("n", max=9)}])
    passes = [InitializedMutableBufferPass(["total"])]
    return export({"forward": method, "again": copy.deepcopy(method)}, passes=passes)


def read_bytes(folder, content):
    (folder / "model.pte").write_bytes(content)
    return read(folder / "model.pte")


def values(file):
    return {name: tensor.to_numpy().tolist() for name, tensor in file.tensors.items()}


def test_embedded_constants_and_inputs(embedded, tmp_path):
    file = read_bytes(tmp_path, embedded.buffer)
    assert values(file) == {"constant:1": FILTER.tolist(), "constant:2": WEIGHT.tolist()}
    assert (file.inputs, file.external) == (INPUTS, {})
    assert nf.load(tmp_path / "model.pte")["constant:2"].dtype == nf.float8_e4m3fn


def test_constants_inside_the_flatbuffer_as_older_files_have_them(embedded, tmp_path):
    file = read_bytes(tmp_path, _program_to_flatbuffer(embedded.executorch_program).data)
    assert values(file) == {"constant:1": FILTER.tolist(), "constant:2": WEIGHT.tolist()}


def test_the_shorter_header_of_older_files(embedded, tmp_path):
    content = (
        embedded.buffer[:12] + (24).to_bytes(4, "little") + embedded.buffer[16:32] + bytes(8) + embedded.buffer[40:]
    )
    assert values(read_bytes(tmp_path, content))["constant:2"] == WEIGHT.tolist()
    with pytest.raises(nf.CheckpointError, match="past the end"):
        read_bytes(tmp_path, content[:-1])


def test_external_constants(external):
    file = read(external / "model.pte")
    assert (file.tensors, file.inputs) == ({}, INPUTS)
    assert file.external == {"layer.weight": TensorSpec("F8_E4M3", (3, 4)), "filter": TensorSpec("F32", (2, 3, 2, 2))}
    assert values(ptd.read(external / "weights.ptd")) == {"layer.weight": WEIGHT.tolist(), "filter": FILTER.tolist()}
    assert nf.dequantize(nf.load(external / "weights.ptd")["layer.weight"]).tolist() == WEIGHT.tolist()


def test_inspect_lists_inputs_and_external_constants(external):
    command = [sys.executable, "-m", "narrowfloat", "inspect", external / "model.pte"]
    found = json.loads(subprocess.check_output([*command, "--json"]))
    assert [(each["name"], each["dtype"], each["shape"]) for each in found["inputs"] + found["external"]] == [
        ("forward:0", "float8_e4m3fn", [2, 4]),
        ("forward:2", "float8_e5m2", [3]),
        ("filter", "float32", [2, 3, 2, 2]),
        ("layer.weight", "float8_e4m3fn", [3, 4]),
    ]
    lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert ["forward:2", "float8_e5m2", "3"] in lines and ["layer.weight", "float8_e4m3fn", "3x4"] in lines


def test_methods_share_constants_and_have_state_and_dynamic_shapes(stateful, tmp_path):
    file = read_bytes(tmp_path, stateful.buffer)
    assert values(file) == {"constant:1": [1, 2], "constant:1.1": [[1], [2]], "mutable:0:1": [7, 8]}
    assert file.inputs == {f"{method}:0 (upper bound)": TensorSpec("F32", (9, 2)) for method in ("forward", "again")}


def constants(program):
    return [each.val for each in program.execution_plan[0].values if getattr(each.val, "data_buffer_idx", 0)]


def test_names_and_blobs(embedded, tmp_path):
    program, store = copy.deepcopy(embedded.executorch_program), NamedDataStore()
    constants(program)[1].extra_tensor_info = schema.ExtraTensorInfo(fully_qualified_name="layer.weight")
    for key in ("packed", "packed again"):
        store.add_named_data(key, b"abc")
    content = serialize_pte_binary(PTEFile(program, named_data=store.get_named_data_store_output()))
    file = read_bytes(tmp_path, bytes(content))
    assert values(file) == {
        "constant:1": FILTER.tolist(),
        "layer.weight": WEIGHT.tolist(),
        "packed": list(b"abc"),
        "packed again": list(b"abc"),
    }
    assert file.tensors["packed"].spec.opaque


def test_their_runtime_runs_a_program_on_our_weights(tmp_path):
    program = export(torch.export.export(Shift(), (torch.arange(3),)), external_constants=True)
    (tmp_path / "model.pte").write_bytes(program.buffer)
    weight = nf.cast(WEIGHT.float() * 2, "e4m3fn")
    unused = nf.quantize(torch.ones(2, 32), "mxfp4")
    nf.save(tmp_path / "ours.ptd", {"unused": unused, "weight": weight, "bias": torch.tensor([1.0, 2.0, 3.0])})
    module = _load_for_executorch(str(tmp_path / "model.pte"), str(tmp_path / "ours.ptd"))
    shifted, rows = module.forward((torch.tensor([2, 0, 1]),))
    assert shifted.tolist() == [3, 2, 4]
    assert rows.dtype == WEIGHT.dtype and rows.tolist() == (WEIGHT.float() * 2)[[2, 0, 1]].tolist()


def change(target, **fields):
    vars(target).update(fields)


def name_all(program, **info):
    for tensor in constants(program):
        change(tensor, extra_tensor_info=schema.ExtraTensorInfo(**info))


def first_input(program):
    return program.execution_plan[0].values[program.execution_plan[0].inputs[0]].val


def in_segment(program, index, offsets, n_bytes=0):
    change(
        program, constant_segment=schema.SubsegmentOffsets(index, offsets), segments=[schema.DataSegment(0, n_bytes)]
    )


DAMAGE = {
    "version 1, and narrowfloat reads up to 0": lambda p: change(p, version=1),
    "method name 'forward' is used twice": lambda p: p.execution_plan.append(p.execution_plan[0]),
    "has 2,000 characters": lambda p: change(p.execution_plan[0], name="x" * 2000),
    "'forward:0' is value -1": lambda p: change(p.execution_plan[0], inputs=[-1]),
    "'forward:0' is value 999": lambda p: change(p.execution_plan[0], inputs=[999]),
    "'forward:0' has the unknown shape_dynamism 3": lambda p: change(first_input(p), shape_dynamism=3),
    "'forward:0' has the unknown scalar type 45": lambda p: change(first_input(p), scalar_type=45),
    "'constant:9' is in buffer 9, but there are only 3": lambda p: change(constants(p)[0], data_buffer_idx=9),
    "'mutable:0:1' is in buffer 1, but there are only 0": lambda p: change(
        constants(p)[0], allocation_info=schema.AllocationDetails(1, 0, 0)
    ),
    "'constant:2' takes 15 bytes, but its buffer has 12": lambda p: change(constants(p)[1], sizes=[3, 5]),
    "'constant:2' has 2 dimensions, but the dim_order": lambda p: change(constants(p)[1], dim_order=[0, 2]),
    "'constant:1' has a storage offset": lambda p: change(constants(p)[0], storage_offset=1),
    "or is sparse": lambda p: change(constants(p)[0], layout=1),
    "'w' is used twice": lambda p: name_all(p, fully_qualified_name="w"),
    "'x' is used twice": lambda p: name_all(p, fully_qualified_name="x", location=1),
    "does not say where": lambda p: name_all(p, location=1),
    "'w' is stored elsewhere": lambda p: name_all(p, fully_qualified_name="w", location=2),
    "both a constant_buffer and a constant_segment": lambda p: in_segment(p, 0, [0]),
    "is in segment 1, but there are only 1": lambda p: in_segment(p, 1, [0]),
    "starts at byte 16 of a segment of 0": lambda p: in_segment(p, 0, [0, 16]),
    "segment 0 ends 4 bytes past": lambda p: in_segment(p, 0, [0], 4),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_faulty_program_is_refused_by_name_and_cause(embedded, tmp_path, cause):
    program = copy.deepcopy(embedded.executorch_program)
    DAMAGE[cause](program)
    with pytest.raises(nf.CheckpointError, match=rf"model\.pte.*{cause}"):
        read_bytes(tmp_path, _program_to_flatbuffer(program).data)


def test_a_constant_may_not_run_into_the_next(embedded, tmp_path):
    program = copy.deepcopy(embedded.executorch_program)
    change(constants(program)[0], sizes=[25], dim_order=[0])
    with pytest.raises(nf.CheckpointError, match="takes 100 bytes, but its buffer has 96"):
        read_bytes(tmp_path, bytes(serialize_pte_binary(PTEFile(program))))


def test_every_truncation_is_refused(stateful, tmp_path):
    for length in range(8, len(stateful.buffer)):
        with pytest.raises(nf.CheckpointError, match="truncated"):
            read_bytes(tmp_path, stateful.buffer[:length])


@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_changed_bytes_are_refused_or_give_tensors_inside_the_file(
    embedded, stateful, external, tmp_path_factory, data
):
    originals = [embedded.buffer, stateful.buffer, (external / "model.pte").read_bytes()]
    content, random = bytearray(originals[data.draw(st.integers(0, 2))]), data.draw(st.randoms(use_true_random=True))
    for _ in range(data.draw(st.integers(1, 8))):
        content[random.randrange(len(content))] = random.choice([0, 1, 4, 0x80, 0xFF, random.randrange(256)])
    try:
        file = read_bytes(tmp_path_factory.getbasetemp(), content)
    except nf.CheckpointError as error:
        assert "model.pte" in str(error)
    else:
        assert all(tensor.to_numpy().shape == tensor.spec.shape for tensor in file.tensors.values())
