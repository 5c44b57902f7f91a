#include "ops.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <tuple>

#include "float_environment.h"

namespace narrowfloat {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Multiplies sizes, and checks that the result leaves room for the kernels to count in bits and to round up.
int64_t checked_product(std::initializer_list<int64_t> factors) {
  int64_t result = 1;
  for (int64_t factor : factors) {
    require(factor > 0, "a shape is empty");
    require(!__builtin_mul_overflow(result, factor, &result) && result < int64_t{1} << 56, "a shape is too large");
  }
  return result;
}

template <class Buffer>
void check_size(const char* name, Buffer buffer, std::initializer_list<int64_t> factors) {
  const int64_t expected = checked_product(factors);
  if (buffer.n_bytes != expected) {
    throw std::invalid_argument(std::string("the buffer of ") + name + " has " + std::to_string(buffer.n_bytes) +
                                " bytes, but its description needs " + std::to_string(expected));
  }
}

int64_t row_bytes(int64_t length, int bits, bool packed) {
  return packed ? (checked_product({length, bits}) + 7) / 8 : length;
}

void check_element(const Format& format) {
  require(format.bits == 4 || format.bits == 6 || format.bits == 8, "elements must have 4, 6 or 8 bits");
  require(format.mantissa_bits >= 0 && format.mantissa_bits <= 5, "elements must have at most 5 mantissa bits");
}

// Checks that every address of a rows x columns matrix lies within the storage.
void check_storage(const Storage& storage, int64_t rows, int64_t columns) {
  int64_t last_offset = 0, tile_size = 1;
  for (const TilingAxis* axis : {&storage.down, &storage.across}) {
    last_offset += *std::max_element(axis->offsets, axis->offsets + (1 << axis->log2_side));
    tile_size <<= axis->log2_side;
  }
  require(last_offset < tile_size, "a tiling has offsets outside its tile");
  require(storage.rows % (1 << storage.down.log2_side) == 0 && storage.columns % (1 << storage.across.log2_side) == 0,
          "a stored matrix must be whole tiles");
  require(storage.rows >= checked_product({rows, storage.repeat}) && storage.columns >= columns,
          "a stored matrix is smaller than what it must hold");
  require(tile_size > 1 || (storage.rows == rows && storage.columns == columns), "only a tiled matrix may be padded");
}

void check_shape(const QuantDesc& desc) {
  const Shape &shape = desc.shape, &block = desc.block;
  checked_product({shape.batch, shape.rows, shape.columns});
  checked_product({block.batch, block.rows, block.columns});
  require(block.rows <= shape.rows && block.columns <= shape.columns, "a block is larger than the matrix");
  require(
      block.batch == 1 || (block.batch == shape.batch && block.rows == shape.rows && block.columns == shape.columns),
      "a block must lie in one matrix or be the whole stack");
}

Shape scales_shape(const QuantDesc& desc) {
  const Shape &shape = desc.shape, &block = desc.block;
  Shape counts{shape.batch / block.batch, (shape.rows - 1) / block.rows + 1, (shape.columns - 1) / block.columns + 1};
  if (desc.signed_scales) (desc.along_rows ? counts.columns : counts.rows) *= 2;
  return counts;
}

template <class Buffer>
void check_parts(const QuantDesc& desc, Buffer elements, Buffer scales, Input tensor_scales) {
  check_shape(desc);
  check_element(desc.element);
  require(desc.scale.bits == 8 || desc.scale.bits == 16 || desc.scale.bits == 32, "scales must have 8, 16 or 32 bits");
  require(!desc.signed_scales || (desc.rule.n_candidates == 1 && desc.scales.repeat == 1),
          "signed scales cannot be searched or repeated");
  require(desc.elements.repeat == 1, "elements cannot be repeated");

  Shape shape = desc.shape, counts = scales_shape(desc);
  if (desc.elements.transposed) std::swap(shape.rows, shape.columns);
  if (desc.scales.transposed) std::swap(counts.rows, counts.columns);
  check_storage(desc.elements, shape.rows, row_bytes(shape.columns, desc.element.bits, desc.packed));
  check_storage(desc.scales, counts.rows, counts.columns);

  check_size("elements", elements, {shape.batch, desc.elements.rows, desc.elements.columns});
  check_size("scales", scales, {counts.batch, desc.scales.rows, desc.scales.columns, desc.scale.bits / 8});
  if (tensor_scales.data && tensor_scales.n_bytes != 4) check_size("tensor scales", tensor_scales, {shape.batch, 4});
}

void check_values(Values x, const Shape& shape) {
  check_size("values", x.bytes, {shape.batch, shape.rows, shape.columns, item_bytes(x.type)});
}

void check_same_stack(const Shape& a, const Shape& b) {
  require(a.batch == b.batch && a.rows == b.rows && a.columns == b.columns, "the descriptors are for different shapes");
}

void check_same_scheme(const QuantDesc& a, const QuantDesc& b) {
  const auto key = [](const Format& f) { return std::tie(f.bits, f.mantissa_bits, f.bias, f.max_code); };
  require(key(a.element) == key(b.element) && key(a.scale) == key(b.scale) && a.rule.carry == b.rule.carry &&
              a.rule.n_candidates == b.rule.n_candidates,
          "two tasks must have the same scheme and rule");
}

void check_alignment(const QuantDesc& desc, const uint8_t* scales) {
  require(reinterpret_cast<uintptr_t>(scales) % (desc.scale.bits / 8) == 0, "scales must be aligned to their items");
}

// Checks that the operand is [batch, rows, k] when seen with the summed axis last.
void check_operand(const Operand& operand, int64_t batch, int64_t rows, int64_t k) {
  if (!operand.desc) {
    require(!operand.transposed, "ordinary values must have the summed axis last");
    return check_values({operand.elements, operand.type}, {batch, rows, k});
  }
  const QuantDesc& desc = *operand.desc;
  check_parts(desc, operand.elements, operand.scales, operand.tensor_scales);
  check_alignment(desc, operand.scales.data);
  check_same_stack(desc.shape, operand.transposed ? Shape{batch, k, rows} : Shape{batch, rows, k});
  require(!desc.elements.transposed && desc.hadamard_signs < 0,
          "an operand cannot be transposed or transformed");
}

void check_offsets(Input offsets, int64_t n_groups, int64_t rows) {
  if (!offsets.data) return require(n_groups == 1, "several matrices need offsets");
  check_size("offsets", offsets, {n_groups + 1, 8});
  for (int64_t g = 0, previous = 0, offset; g <= n_groups; ++g, previous = offset) {
    std::memcpy(&offset, offsets.data + 8 * g, 8);
    require(previous <= offset && offset <= rows, "offsets must ascend within the rows");
  }
}

void check_projection(const Projection& projection, int64_t n_experts, int64_t n, int64_t k) {
  require(projection.n_experts == n_experts && projection.n == n && projection.k == k && k <= INT32_MAX / 2,
          "a projection's shape does not fit the model");
  check_operand(projection.weight, n_experts, n, k);
  if (projection.bias.bytes.data) check_values(projection.bias, {n_experts, 1, n});
}

void check_mlp(const Mlp& mlp, int64_t n_experts, int64_t width) {
  check_projection(mlp.down, n_experts, width, mlp.down.k);
  check_projection(mlp.gate, n_experts, mlp.up.n_experts ? mlp.down.k : 2 * mlp.down.k, width);
  if (mlp.up.n_experts) check_projection(mlp.up, n_experts, mlp.down.k, width);
}

void check_feed_forward(const FeedForward& mlp, int64_t width) {
  require(mlp.top_k >= 0 && mlp.top_k <= mlp.router.n, "a token cannot have more experts than there are");
  if (mlp.top_k) {
    check_projection(mlp.router, 1, mlp.router.n, width);
    check_mlp(mlp.experts, mlp.router.n, width);
  }
  if (mlp.shared.down.n_experts || !mlp.top_k) check_mlp(mlp.shared, 1, width);
  if (mlp.shared_gate.n_experts) check_projection(mlp.shared_gate, 1, 1, width);
}

void check_attention(const Attention& attention, const LlamaLike& model) {
  const int64_t width = model.head.k, size = model.head_size;
  check_projection(attention.q, 1, model.n_heads * size, width);
  check_projection(attention.k, 1, model.n_kv_heads * size, width);
  check_projection(attention.v, 1, model.n_kv_heads * size, width);
  check_projection(attention.o, 1, width, model.n_heads * size);
  for (const Norm& norm : {attention.q_norm, attention.k_norm}) {
    if (norm.gain.bytes.data) check_values(norm.gain, {1, 1, size});
  }
  require(attention.window >= 1, "a token must attend to itself");
}

template <class Buffer>
void check_screen(const Projection& head, Buffer screen) {
  require(!head.weight.desc && !head.bias.bytes.data, "only a head of ordinary floats with no bias has a screen");
  check_size("the screen", screen, {head.n, 4 + head.k});
}

float* checked_logits(const LlamaLike& model, Output logits) {
  check_size("logits", logits, {model.head.n, 4});
  require(reinterpret_cast<uintptr_t>(logits.data) % 4 == 0, "logits must be aligned to their items");
  return reinterpret_cast<float*>(logits.data);
}

}  // namespace

void encode(Machine machine, Values x, const CodeMatrix& matrix, Rounding rounding, bool saturate, Output out) {
  check_element(matrix.format);
  check_values(x, {1, matrix.rows, matrix.columns});
  check_size("elements", out, {matrix.rows, row_bytes(matrix.columns, matrix.format.bits, matrix.packed)});
  const DefaultFloatEnvironment environment;
  machine.target->encode(x, matrix, rounding, saturate, out.data, machine.n_threads);
}

void decode(Machine machine, Input data, const CodeMatrix& matrix, ValueType type, Output out) {
  check_element(matrix.format);
  check_size("elements", data, {matrix.rows, row_bytes(matrix.columns, matrix.format.bits, matrix.packed)});
  check_size("values", out, {matrix.rows, matrix.columns, item_bytes(type)});
  const DefaultFloatEnvironment environment;
  machine.target->decode(data.data, matrix, type, out.data, machine.n_threads);
}

void repack(Machine machine, Input data, int64_t rows, int64_t columns, int bits, bool pack, Output out) {
  require(bits == 4 || bits == 6 || bits == 8, "codes must have 4, 6 or 8 bits");
  check_size(pack ? "codes" : "packed rows", data, {rows, row_bytes(columns, bits, !pack)});
  check_size(pack ? "packed rows" : "codes", out, {rows, row_bytes(columns, bits, pack)});
  machine.target->repack(data.data, rows, columns, bits, pack, out.data, machine.n_threads);
}

void tensor_scales(Machine machine, Values x, const QuantDesc* descs, int n_descs, Output out) {
  require(n_descs >= 1 && n_descs <= kMaxQuantTasks, "there must be one or two descriptors");
  for (int i = 0; i < n_descs; ++i) check_same_stack(descs[i].shape, descs[0].shape);
  check_values(x, descs[0].shape);
  check_size("tensor scales", out, {n_descs, 4});
  const DefaultFloatEnvironment environment;
  machine.target->tensor_scales(x, descs, n_descs, out.data, machine.n_threads);
}

void quantize(Machine machine, Values x, const QuantTask* tasks, int n_tasks) {
  require(n_tasks >= 1 && n_tasks <= kMaxQuantTasks, "there must be one or two tasks");
  for (int i = 0; i < n_tasks; ++i) {
    const QuantTask& task = tasks[i];
    const QuantDesc& desc = *task.desc;
    check_same_stack(desc.shape, tasks[0].desc->shape);
    check_same_scheme(desc, *tasks[0].desc);
    check_parts(desc, task.elements, task.scales, task.tensor_scales);
    check_alignment(desc, task.scales.data);
    if (task.given_scales.data) {
      const Shape counts = scales_shape(desc);
      check_size("given scales", task.given_scales, {counts.batch, counts.rows, counts.columns, desc.scale.bits / 8});
      check_alignment(desc, task.given_scales.data);
    } else {
      require(desc.block.batch == 1 || task.tensor_scales.n_bytes <= 4,
              "a block that spans the stack cannot have a tensor scale for each matrix");
    }
  }
  check_values(x, tasks[0].desc->shape);
  const DefaultFloatEnvironment environment;
  machine.target->quantize(x, tasks, n_tasks, machine.n_threads);
}

void dequantize(Machine machine, const QuantDesc& desc, Input elements, Input scales, Input tensor_scales,
                ValueType type, Output out) {
  check_parts(desc, elements, scales, tensor_scales);
  check_alignment(desc, scales.data);
  require(!desc.elements.transposed && desc.elements.down.log2_side + desc.elements.across.log2_side == 0,
          "only row-major elements can be dequantized");
  check_size("values", out, {desc.shape.batch, desc.shape.rows, desc.shape.columns, item_bytes(type)});
  const DefaultFloatEnvironment environment;
  machine.target->dequantize(desc, elements.data, scales.data, tensor_scales, type, out.data, machine.n_threads);
}

void gptq_panel(Machine machine, const GptqPanel& panel) {
  check_size("weights", panel.weights, {panel.columns, panel.rows, 4});
  check_size("adjusted weights", panel.adjusted, {panel.columns, panel.rows, 4});
  check_size("feedback", panel.feedback, {panel.columns, panel.columns, 4});
  check_size("candidates", panel.scales, {panel.blocks, panel.candidates, panel.rows, 4});
  check_size("rounded weights", panel.rounded, {panel.columns, panel.rows, 4});
  check_size("choices", panel.choices, {panel.blocks, panel.rows, 4});
  require(panel.columns <= kMaxGptqColumns && panel.columns % panel.blocks == 0 &&
              panel.columns / panel.blocks <= kMaxGptqBlock,
          "a panel must be whole blocks of at most 32 columns, and at most 256 columns in all");
  require(panel.mantissa_bits >= 0 && panel.mantissa_bits <= 5, "elements must have at most 5 mantissa bits");
  const DefaultFloatEnvironment environment;
  machine.target->gptq_panel(panel, machine.n_threads);
}

void matmul(Machine machine, const Gemm& gemm, Output out) {
  require(gemm.w.desc, "the weight must be narrow");
  const int64_t n_groups = gemm.w.desc->shape.batch;
  check_operand(gemm.x, 1, gemm.m, gemm.k);
  check_operand(gemm.w, n_groups, gemm.n, gemm.k);
  check_offsets(gemm.offsets, n_groups, gemm.m);
  const Values& bias = gemm.bias;
  if (bias.bytes.data && bias.bytes.n_bytes != gemm.n * item_bytes(bias.type)) {
    check_size("biases", bias.bytes, {n_groups, gemm.n, item_bytes(bias.type)});
  }
  check_size("values", out, {gemm.m, gemm.n, item_bytes(gemm.type)});
  const DefaultFloatEnvironment environment;
  machine.target->matmul(gemm, out.data, machine.n_threads);
}

void check_model(const LlamaLike& model) {
  const int64_t width = model.head.k, size = model.head_size;
  require(size >= 2 && size <= kMaxHeadSize && size % 2 == 0, "the head size must be even, and at most 512");
  require(model.n_kv_heads >= 1 && model.n_heads % model.n_kv_heads == 0, "each KV head must have equally many heads");
  check_projection(model.head, 1, model.head.n, width);
  check_projection(model.embedding, 1, model.embedding.n, width);
  require(!model.embedding.weight.transposed, "the embedding cannot be stored transposed");
  check_values(model.norm.gain, {1, 1, width});
  for (const DecoderBlock* block = model.blocks; block < model.blocks + model.n_blocks; ++block) {
    check_values(block->attention_norm.gain, {1, 1, width});
    check_attention(block->attention, model);
    check_values(block->mlp_norm.gain, {1, 1, width});
    check_feed_forward(block->mlp, width);
  }
  const KvCache& cache = model.cache;
  check_size("the cache", cache.entries,
             {model.n_blocks, 2, model.n_kv_heads, cache.capacity, size, item_bytes(cache.type)});
  check_size("rotations", cache.rotations, {cache.capacity, size, 4});
}

void decode_token(Machine machine, const LlamaLike& model, int64_t token, int64_t position, Input screen,
                  Output logits) {
  require(token >= 0 && token < model.embedding.n, "the token is not in the vocabulary");
  require(position >= 0 && position < model.cache.capacity, "the position is not in the cache");
  if (screen.data) check_screen(model.head, screen);
  const DefaultFloatEnvironment environment;
  machine.target->decode_token(model, token, position, screen.data, checked_logits(model, logits), machine.n_threads);
}

void build_head_screen(Machine machine, const LlamaLike& model, Output screen) {
  check_screen(model.head, screen);
  const DefaultFloatEnvironment environment;
  machine.target->build_head_screen(model.head, screen.data, machine.n_threads);
}

void apply_head(Machine machine, const LlamaLike& model, Values hidden, Output logits) {
  check_values(hidden, {1, 1, model.head.k});
  const DefaultFloatEnvironment environment;
  machine.target->apply_head(model, hidden, checked_logits(model, logits), machine.n_threads);
}

}  // namespace narrowfloat
