// Runs the calls that arrive on standard input, for kernels that Python cannot load: another architecture's, or a
// build with sanitizers. cpu_replay.py is the other end.
//
// A call is a count of fields and then each field as a size and its bytes. The reply is the output fields, filled.
#include <cfenv>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops.h"

using namespace narrowfloat;

namespace {

class Call {
 public:
  bool receive() {
    int64_t n_fields = 0;
    if (!read(&n_fields, sizeof n_fields)) return false;
    while (n_fields--) {
      int64_t size = 0;
      read(&size, sizeof size);
      read(fields_.emplace_back(size).data(), size);  // exactly its size, so that a sanitizer sees any overrun
    }
    return true;
  }

  void reply() const {
    for (Output out : outputs_) std::fwrite(out.data, 1, out.n_bytes, stdout);
    std::fflush(stdout);
  }

  // Each takes the next field.
  Input input() {
    const Output field = next();
    return {field.n_bytes ? field.data : nullptr, field.n_bytes};
  }
  Output output() { return outputs_.emplace_back(next()); }
  std::string text() {
    const Output field = next();
    return {field.data, field.data + field.n_bytes};
  }
  template <class T>
  T description() {
    const Output field = next();
    if (field.n_bytes != sizeof(T)) throw std::runtime_error("the installed extension is older than csrc/; rebuild it");
    T value;
    std::memcpy(&value, field.data, sizeof value);
    return value;
  }
  int64_t number() { return description<int64_t>(); }
  int small_number() { return static_cast<int>(number()); }
  ValueType type() { return static_cast<ValueType>(number()); }
  Values values() { return {input(), type()}; }
  CodeMatrix matrix() { return {description<Format>(), number(), number(), number() != 0}; }

  Operand operand(QuantDesc& desc) {
    const bool narrow = !fields_.at(n_taken_).empty();
    narrow ? void(desc = description<QuantDesc>()) : void(next());
    return {narrow ? &desc : nullptr, input(), input(), input(), type(), number() != 0};
  }

 private:
  static bool read(void* to, size_t size) { return size == 0 || std::fread(to, size, 1, stdin) == 1; }

  Output next() {
    std::vector<uint8_t>& field = fields_.at(n_taken_++);
    return {field.data(), static_cast<int64_t>(field.size())};
  }

  std::vector<std::vector<uint8_t>> fields_;
  std::vector<Output> outputs_;
  size_t n_taken_ = 0;
};

const Target* find_target(const std::string& name) {
  for (auto* target = supported_targets(); *target; ++target) {
    if ((*target)->name == name) return *target;
  }
  throw std::runtime_error("no target " + name);
}

// Braces evaluate arguments in order, where parentheses need not.
struct InOrder {
  template <class Function, class... Arguments>
  InOrder(Function function, Arguments... arguments) {
    function(arguments...);
  }
};

void run(Call& call) {
  const std::string operation = call.text();
  const Machine machine{find_target(call.text()), call.small_number()};
  QuantDesc descs[kMaxQuantTasks];
  if (operation == "encode") {
    InOrder{encode,       machine, call.values(), call.matrix(), call.description<Rounding>(), call.number() != 0,
            call.output()};
  } else if (operation == "decode") {
    InOrder{decode, machine, call.input(), call.matrix(), call.type(), call.output()};
  } else if (operation == "repack") {
    InOrder{repack,       machine, call.input(), call.number(), call.number(), call.small_number(), call.number() != 0,
            call.output()};
  } else if (operation == "dequantize") {
    InOrder{dequantize,  machine,      call.description<QuantDesc>(), call.input(), call.input(), call.input(),
            call.type(), call.output()};
  } else if (operation == "multiply") {
    const Gemm gemm{call.operand(descs[0]), call.operand(descs[1]), call.number(),      call.number(), call.number(),
                    call.values(),          call.input(),           call.number() != 0, call.type()};
    matmul(machine, gemm, call.output());
  } else if (operation == "name_path") {
    const QuantDesc w = call.description<QuantDesc>();
    const int64_t transposed = call.number(), rows = call.number(), int8 = call.number(), bfloat16_x = call.number();
    const Output out = call.output();
    std::snprintf(reinterpret_cast<char*>(out.data), out.n_bytes, "%s",
                  machine.target->kernel_name(w, transposed, rows, int8, bfloat16_x));
  } else if (operation == "tensor_scales") {
    const Values x = call.values();
    const int n_descs = call.small_number();
    for (int i = 0; i < n_descs; ++i) descs[i] = call.description<QuantDesc>();
    tensor_scales(machine, x, descs, n_descs, call.output());
  } else {
    const Values x = call.values();
    const int n_tasks = call.small_number();
    QuantTask tasks[kMaxQuantTasks];
    for (int i = 0; i < n_tasks; ++i) {
      descs[i] = call.description<QuantDesc>();
      tasks[i] = {descs + i, call.description<Rounding>(), call.input(), call.input(), call.output(), call.output()};
    }
    quantize(machine, x, tasks, n_tasks);
  }
}

}  // namespace

int main() {
  std::fesetround(FE_UPWARD);  // which the kernels must neither obey nor lose
  for (Call call; call.receive(); call = Call()) {
    run(call);
    if (std::fegetround() != FE_UPWARD) throw std::runtime_error("the rounding mode was not restored");
    call.reply();
  }
}
