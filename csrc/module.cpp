// The Python binding. backends/cpu/_native.pyi gives the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <exception>
#include <stdexcept>
#include <string_view>

#include "ops.h"
#include "pool.h"
#include "shutdown.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace narrowfloat {
namespace {

// Holds Python buffers for the length of a call. It asks for bytes without a format, which NumPy cannot give for
// bfloat16.
class Buffers {
 public:
  Buffers() = default;
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    for (int i = 0; i < n_views_; ++i) PyBuffer_Release(&views_[i]);
  }

  Input input(nb::handle object) {
    if (object.is_none()) return {};
    const Output bytes = take(object, PyBUF_SIMPLE);
    return {bytes.data, bytes.n_bytes};
  }

  Output output(nb::handle object) { return take(object, PyBUF_WRITABLE); }

 private:
  Output take(nb::handle object, int flags) {
    Py_buffer& view = views_.at(n_views_);
    if (PyObject_GetBuffer(object.ptr(), &view, flags) != 0) throw nb::python_error();
    ++n_views_;
    return {static_cast<uint8_t*>(view.buf), view.len};
  }

  std::array<Py_buffer, 1 + 4 * kMaxQuantTasks> views_;
  int n_views_ = 0;
};

template <class Function>
void without_gil(Function function) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    function();
  } catch (...) {
    error = std::current_exception();
  }
  run_or_park([state] { PyEval_RestoreThread(state); });
  if (error) std::rethrow_exception(error);
}

// `bytes(description)` lets a call be replayed on kernels that Python cannot load, such as those of another
// architecture.
template <class Description>
nb::class_<Description> bind(nb::module_& module, const char* name) {
  static_assert(std::is_trivially_copyable_v<Description>);
  return nb::class_<Description>(module, name).def("__bytes__", [](const Description& self) {
    return nb::bytes(reinterpret_cast<const char*>(&self), sizeof self);
  });
}

TilingAxis tiling_axis(const std::vector<uint16_t>& offsets) {
  const size_t side = offsets.size();
  if (side == 0 || side > kMaxTilingSide || (side & (side - 1))) {
    throw std::invalid_argument("the sides of a tile must be powers of two, up to 256");
  }
  TilingAxis axis{__builtin_ctzll(side), {}};
  std::copy(offsets.begin(), offsets.end(), axis.offsets);
  return axis;
}

void bind_descriptions(nb::module_& module) {
  nb::enum_<ValueType>(module, "ValueType")
      .value("float64", ValueType::float64)
      .value("float32", ValueType::float32)
      .value("float16", ValueType::float16)
      .value("bfloat16", ValueType::bfloat16);

  nb::enum_<RoundingMode>(module, "RoundingMode")
      .value("nearest_even", RoundingMode::nearest_even)
      .value("nearest_away", RoundingMode::nearest_away)
      .value("nearest_toward_zero", RoundingMode::nearest_toward_zero)
      .value("toward_zero", RoundingMode::toward_zero)
      .value("up", RoundingMode::up)
      .value("down", RoundingMode::down)
      .value("stochastic", RoundingMode::stochastic);

  bind<Rounding>(module, "Rounding").def(nb::init<RoundingMode, uint64_t, uint32_t>(), "mode"_a, "seed"_a, "stream"_a);

  bind<Format>(module, "Format")
      .def(nb::init<int, int, int, int, int, bool, bool, bool>(), "bits"_a, "mantissa_bits"_a, "bias"_a, "max_code"_a,
           "nan_code"_a, "has_sign"_a, "has_infinity"_a, "has_negative_zero"_a);

  bind<ScaleRule>(module, "ScaleRule")
      .def(
          "__init__",
          [](ScaleRule* self, int carry, const std::vector<std::pair<double, int>>& candidates, double lowest,
             double highest, double tensor_divisor, double lowest_tensor_scale) {
            if (candidates.empty() || candidates.size() > kMaxCandidates) {
              throw std::invalid_argument("a rule must have from 1 to 16 candidates");
            }
            const int n = static_cast<int>(candidates.size());
            new (self) ScaleRule{carry, n, {}, {}, lowest, highest, tensor_divisor, lowest_tensor_scale};
            for (int i = 0; i < n; ++i) std::tie(self->targets[i], self->steps[i]) = candidates[i];
          },
          "carry"_a, "candidates"_a, "lowest"_a, "highest"_a, "tensor_divisor"_a, "lowest_tensor_scale"_a);

  bind<Storage>(module, "Storage")
      .def(
          "__init__",
          [](Storage* self, int64_t rows, int64_t columns, bool transposed, int repeat,
             const std::vector<uint16_t>& row_offsets, const std::vector<uint16_t>& column_offsets) {
            new (self)
                Storage{rows, columns, transposed, repeat, tiling_axis(row_offsets), tiling_axis(column_offsets)};
          },
          "rows"_a, "columns"_a, "transposed"_a, "repeat"_a, "row_offsets"_a, "column_offsets"_a);

  bind<Shape>(module, "Shape").def(nb::init<int64_t, int64_t, int64_t>(), "batch"_a, "rows"_a, "columns"_a);

  bind<QuantDesc>(module, "Plan")
      .def(nb::init<Format, Format, Shape, Shape, bool, bool, bool, int, ScaleRule, Storage, Storage>(), "element"_a,
           "scale"_a, "shape"_a, "block"_a, "along_rows"_a, "signed_scales"_a, "packed"_a, "hadamard_signs"_a, "rule"_a,
           "elements"_a, "scales"_a);

  nb::class_<Machine>(module, "Machine")
      .def(
          "__init__",
          [](Machine* self, const char* target, int n_threads) {
            if (n_threads < 0 || n_threads > kMaxThreads) throw std::invalid_argument("too many or too few threads");
            for (auto* each = supported_targets(); *each; ++each) {
              if (std::string_view((*each)->name) == target) return void(new (self) Machine{*each, n_threads});
            }
            throw std::invalid_argument("this processor cannot run that target");
          },
          "target"_a, "n_threads"_a);
}

void bind_operations(nb::module_& module) {
  module.def("encode", [](Machine machine, nb::handle x, ValueType type, Format format, int64_t rows, int64_t columns,
                          bool packed, Rounding rounding, bool saturate, nb::handle out) {
    Buffers buffers;
    const Values values{buffers.input(x), type};
    const Output output = buffers.output(out);
    without_gil([&] { encode(machine, values, {format, rows, columns, packed}, rounding, saturate, output); });
  });

  module.def("decode", [](Machine machine, nb::handle data, Format format, int64_t rows, int64_t columns, bool packed,
                          ValueType type, nb::handle out) {
    Buffers buffers;
    const Input input = buffers.input(data);
    const Output output = buffers.output(out);
    without_gil([&] { decode(machine, input, {format, rows, columns, packed}, type, output); });
  });

  module.def("repack",
             [](Machine machine, nb::handle data, int64_t rows, int64_t columns, int bits, bool pack, nb::handle out) {
               Buffers buffers;
               const Input input = buffers.input(data);
               const Output output = buffers.output(out);
               without_gil([&] { repack(machine, input, rows, columns, bits, pack, output); });
             });

  module.def("tensor_scales",
             [](Machine machine, nb::handle x, ValueType type, const std::vector<QuantDesc>& descs, nb::handle out) {
               Buffers buffers;
               const Values values{buffers.input(x), type};
               const Output output = buffers.output(out);
               const int n_descs = static_cast<int>(descs.size());
               without_gil([&] { tensor_scales(machine, values, descs.data(), n_descs, output); });
             });

  using TaskTuple = std::tuple<QuantDesc, Rounding, nb::object, nb::object, nb::object, nb::object>;
  module.def("quantize", [](Machine machine, nb::handle x, ValueType type, const std::vector<TaskTuple>& tuples) {
    if (tuples.size() > kMaxQuantTasks) throw std::invalid_argument("there must be one or two tasks");
    Buffers buffers;
    const Values values{buffers.input(x), type};
    QuantTask tasks[kMaxQuantTasks];
    int n_tasks = 0;
    for (const auto& [desc, rounding, given_scales, t, elements, scales] : tuples) {
      tasks[n_tasks++] = {&desc,
                          rounding,
                          buffers.input(given_scales),
                          buffers.input(t),
                          buffers.output(elements),
                          buffers.output(scales)};
    }
    without_gil([&] { quantize(machine, values, tasks, n_tasks); });
  });

  module.def(
      "dequantize",
      [](Machine machine, const QuantDesc& desc, nb::handle elements, nb::handle scales, nb::handle t, ValueType type,
         nb::handle out) {
        Buffers buffers;
        const Input inputs[] = {buffers.input(elements), buffers.input(scales), buffers.input(t)};
        const Output output = buffers.output(out);
        without_gil([&] { dequantize(machine, desc, inputs[0], inputs[1], inputs[2], type, output); });
      },
      "machine"_a, "plan"_a, "elements"_a, "scales"_a, "tensor_scales"_a.none(), "type"_a, "out"_a);
}

void bind_gptq(nb::module_& module) {
  module.def("gptq_panel", [](Machine machine, nb::handle weights, nb::handle adjusted, nb::handle feedback,
                              nb::handle scales, nb::handle rounded, nb::handle choices, int64_t rows, int columns,
                              int blocks, int candidates, int mantissa_bits, float largest, float smallest_normal,
                              uintptr_t parallel, int team_size) {
    Buffers buffers;
    const GptqPanel panel{buffers.input(weights), buffers.input(adjusted), buffers.input(feedback),
                          buffers.input(scales),  buffers.output(rounded), buffers.output(choices),
                          rows, columns, blocks, candidates, mantissa_bits, largest, smallest_normal};
    const BorrowedTeam team(reinterpret_cast<BorrowedTeam::Parallel>(machine.n_threads ? 0 : parallel), team_size);
    without_gil([&] { gptq_panel(machine, panel); });
  });
}

Operand take_operand(Buffers& buffers, const nb::tuple& fields) {
  return {nb::cast<const QuantDesc*>(fields[0]),
          buffers.input(fields[1]),
          buffers.input(fields[2]),
          buffers.input(fields[3]),
          nb::cast<ValueType>(fields[4]),
          nb::cast<bool>(fields[5])};
}

// A GEMM with one weight, to be repeated on ordinary values that are known only by their addresses. Taking buffers
// would cost as much as a small layer does.
class BoundGemm {
 public:
  BoundGemm(nb::tuple w, int64_t m, int64_t n, int64_t k, ValueType x_type, ValueType bias_type, ValueType type)
      : fields_(w), gemm_{{nullptr, {}, {}, {}, x_type, false},
                          take_operand(buffers_, w),
                          m,
                          n,
                          k,
                          {{}, bias_type},
                          {},
                          false,
                          type} {}

  void run(Machine machine, uintptr_t x, uintptr_t bias, uintptr_t out, uintptr_t parallel, int team_size) const {
    Gemm gemm = gemm_;
    gemm.x.elements = {reinterpret_cast<const uint8_t*>(x), gemm.m * gemm.k * item_bytes(gemm.x.type)};
    if (bias) gemm.bias.bytes = {reinterpret_cast<const uint8_t*>(bias), gemm.n * item_bytes(gemm.bias.type)};
    const Output output{reinterpret_cast<uint8_t*>(out), gemm.m * gemm.n * item_bytes(gemm.type)};
    const BorrowedTeam team(reinterpret_cast<BorrowedTeam::Parallel>(machine.n_threads ? 0 : parallel), team_size);
    without_gil([&] { matmul(machine, gemm, output); });
  }

 private:
  nb::tuple fields_;  // keeps the descriptor alive
  Buffers buffers_;
  Gemm gemm_;
};

void bind_gemm(nb::module_& module) {
  nb::class_<BoundGemm>(module, "BoundProduct")
      .def(nb::init<nb::tuple, int64_t, int64_t, int64_t, ValueType, ValueType, ValueType>())
      .def("run", &BoundGemm::run);

  module.def(
      "multiply",
      [](Machine machine, nb::tuple x, nb::tuple w, int64_t m, int64_t n, int64_t k, nb::handle bias,
         ValueType bias_type, nb::handle offsets, bool int8, ValueType type, nb::handle out) {
        Buffers buffers;
        const Operand left = take_operand(buffers, x), right = take_operand(buffers, w);
        const Values biases{buffers.input(bias), bias_type};
        const Gemm gemm{left, right, m, n, k, biases, buffers.input(offsets), int8, type};
        const Output output = buffers.output(out);
        without_gil([&] { matmul(machine, gemm, output); });
      },
      "machine"_a, "x"_a, "w"_a, "m"_a, "n"_a, "k"_a, "bias"_a.none(), "bias_type"_a, "offsets"_a.none(), "int8"_a,
      "type"_a, "out"_a);

  module.def("name_path",
             [](Machine machine, const QuantDesc& w, bool transposed, int64_t rows, bool int8, bool bfloat16_x) {
               const char* kernel = machine.target->kernel_name(w, transposed, rows, int8, bfloat16_x);
               return nb::str("{} {}").format(machine.target->name, kernel);
             });
}

// A Llama-like model and its KV cache. The tuples are those of backends/cpu/decoding.py.
class BoundModel {
 public:
  using Team = std::pair<uintptr_t, int>;  // the address of GOMP_parallel, and the number of threads

  explicit BoundModel(nb::tuple fields) : fields_(fields) {
    for (nb::handle block : nb::cast<nb::tuple>(fields[1])) {
      blocks_.push_back({norm(block[0]), attention(block[1]), norm(block[2]), feed_forward(block[3])});
    }
    model_ = {projection(fields[0]),    blocks_.data(),           static_cast<int64_t>(blocks_.size()),
              norm(fields[2]),          projection(fields[3]),    nb::cast<int>(fields[4]),
              nb::cast<int>(fields[5]), nb::cast<int>(fields[6]), nb::cast<bool>(fields[7]),
              cache(fields[8])};
    check_model(model_);
  }
  BoundModel(const BoundModel&) = delete;

  void decode(Machine machine, int64_t token, int64_t position, nb::handle screen, nb::handle logits, Team team) const {
    Buffers buffers;
    const Input input = buffers.input(screen);
    const Output output = buffers.output(logits);
    run_on(machine, team, [&] { decode_token(machine, model_, token, position, input, output); });
  }

  void build_screen(Machine machine, nb::handle screen, Team team) const {
    Buffers buffers;
    const Output output = buffers.output(screen);
    run_on(machine, team, [&] { build_head_screen(machine, model_, output); });
  }

  void head(Machine machine, nb::handle hidden, ValueType type, nb::handle logits, Team team) const {
    Buffers buffers;
    const Values input{buffers.input(hidden), type};
    const Output output = buffers.output(logits);
    run_on(machine, team, [&] { apply_head(machine, model_, input, output); });
  }

 private:
  template <class Function>
  static void run_on(Machine machine, Team team, Function function) {
    const auto parallel = reinterpret_cast<BorrowedTeam::Parallel>(machine.n_threads ? 0 : team.first);
    const BorrowedTeam borrowed(parallel, team.second);
    without_gil(function);
  }

  Values values(nb::handle f) {
    return f.is_none() ? Values{} : Values{buffers_.emplace_back().input(f[0]), nb::cast<ValueType>(f[1])};
  }

  Norm norm(nb::handle f) { return f.is_none() ? Norm{} : Norm{values(f[0]), nb::cast<float>(f[1])}; }

  Projection projection(nb::handle f) {
    if (f.is_none()) return {};
    return {take_operand(buffers_.emplace_back(), nb::cast<nb::tuple>(f[0])),
            values(f[1]),
            nb::cast<int64_t>(f[2]),
            nb::cast<int64_t>(f[3]),
            nb::cast<int64_t>(f[4]),
            nb::cast<bool>(f[5])};
  }

  Attention attention(nb::handle f) {
    return {projection(f[0]), projection(f[1]), projection(f[2]),      projection(f[3]),
            norm(f[4]),       norm(f[5]),       nb::cast<float>(f[6]), nb::cast<int64_t>(f[7])};
  }

  Mlp mlp(nb::handle f) { return f.is_none() ? Mlp{} : Mlp{projection(f[0]), projection(f[1]), projection(f[2])}; }

  FeedForward feed_forward(nb::handle f) {
    return {mlp(f[0]), mlp(f[1]), projection(f[2]), projection(f[3]), nb::cast<int>(f[4]), nb::cast<bool>(f[5])};
  }

  KvCache cache(nb::handle f) {
    Buffers& buffers = buffers_.emplace_back();
    return {buffers.output(f[0]), nb::cast<ValueType>(f[1]), buffers.input(f[2]), nb::cast<int64_t>(f[3])};
  }

  nb::tuple fields_;  // keeps the descriptors alive
  std::deque<Buffers> buffers_;
  std::vector<DecoderBlock> blocks_;
  LlamaLike model_;
};

void bind_decoding(nb::module_& module) {
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  nb::class_<BoundModel>(module, "BoundModel")
      .def(nb::init<nb::tuple>())
      .def("decode", &BoundModel::decode, "machine"_a, "token"_a, "position"_a, "screen"_a.none(), "logits"_a, "team"_a)
      .def("build_screen", &BoundModel::build_screen)
      .def("head", &BoundModel::head);
}

// Reads the settings with getenv, because os.environ takes as long to miss one variable as a small cast takes to run.
nb::tuple settings() {
  const auto read = [](const char* name) {
    const char* value = getenv(name);
    return value ? nb::steal(PyUnicode_DecodeFSDefault(value)) : nb::none();
  };
  return nb::make_tuple(read("NARROWFLOAT_CPU_TARGET"), read("NARROWFLOAT_THREADS"), read("NARROWFLOAT_BACKEND"),
                        read("NARROWFLOAT_GPU_KERNEL"));
}

}  // namespace
}  // namespace narrowfloat

NB_MODULE(_native, module) {
  using namespace narrowfloat;
  nb::set_leak_warnings(false);  // a daemon thread that is in a call at exit keeps its arguments alive
  bind_descriptions(module);
  bind_operations(module);
  bind_gptq(module);
  bind_gemm(module);
  bind_decoding(module);

  nb::list names;
  for (auto* target = supported_targets(); *target; ++target) names.append((*target)->name);
  module.attr("TARGETS") = nb::tuple(names);
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("settings", settings);
  module.def("available_threads", available_threads);
}
