// Block quantization of one or two tasks, which share each band of the input.
//
// Where cells are blocks, one pass chooses the scales and encodes the elements. Otherwise the scales are stored first,
// and that pass reads them back as if they were given.
#pragma once

#include "kernels/encoder.h"
#include "kernels/search.h"

namespace narrowfloat::NF_TARGET {

class Quantizer {
 public:
  Quantizer(const QuantTask& task, const Grid& grid)
      : task_(task),
        desc_(*task.desc),
        grid_(grid),
        cells_(desc_, grid),
        hadamard_(desc_, false),
        scaler_(desc_),
        encoder_(desc_.element, task.rounding, true, grid),
        elements_(desc_, task.elements),
        scales_(desc_, desc_.scales, task.scales.data),
        given_storage_(row_major_scales(desc_)),
        given_(desc_, given_storage_, task.given_scales.data),
        scales_from_(scales_origin()) {}

  bool needs_survey() const { return scales_from_ == Origin::survey; }

  // Prepares the outputs, and stores the scales that neither `survey` nor `encode` will.
  void prepare(Values x, int n_threads) const {
    elements_.prepare(n_threads);
    if (needs_survey() || is_tiled(desc_.scales)) clear(task_.scales, n_threads);
    if (scales_from_ == Origin::given) scales_.copy_from(given_, n_threads);
    if (scales_from_ == Origin::region_search) RegionSearch(x, task_, n_threads).run();
  }

  // A scale's code never falls as amax grows, and NaN's is the highest. So a block's code is the largest of those that
  // its cells would get alone, and the output itself can gather them.
  void survey(const Area& band, Workspace& work) const {
    const float* values = hadamard_.apply(work.values, band, grid_.width, work.transformed);
    for (int side = 0; side <= desc_.signed_scales; ++side) {
      choose_scales(values, band, side, work);
      scales_.raise(band, cells_, side, work.scale_codes);
    }
  }

  // For transposed storage, `tile_codes` gathers the bands of `tile` until `finish`. Returns the band's codes.
  CodeRows encode(const Area& tile, const Area& band, Lookahead ahead, Workspace& work, uint8_t* tile_codes) const {
    const int width = grid_.width;
    const float* values = hadamard_.apply(work.values, band, width, work.transformed);
    find_factors(values, band, work);

    const bool transposed = elements_.transposed();
    const bool in_place = !transposed && elements_.holds_code_rows() && band.columns == width;
    CodeRows codes = in_place ? elements_.code_rows(band) : CodeRows{work.codes, width};
    if (transposed) codes.data = tile_codes + (band.row - tile.row) * width;
    encode_scaled(values, band, ahead, work, codes);
    if (!transposed && !in_place) elements_.write(band, codes, work);
    return codes;
  }

  void finish(const Area& tile, uint8_t* tile_codes, Workspace& work) const {
    if (elements_.transposed()) elements_.write_transposed(tile, {tile_codes, grid_.width}, work);
  }

 private:
  enum class Origin { given, band, survey, region_search };

  bool is_given() const { return task_.given_scales.data; }

  Origin scales_origin() const {
    if (is_given()) return Origin::given;
    if (scaler_.n_candidates() == 1) return cells_.are_blocks ? Origin::band : Origin::survey;
    return cells_.are_blocks && Cells(desc_, search_grid(desc_)).are_blocks ? Origin::band : Origin::region_search;
  }

  bool multiplies() const {
    return !is_given() && !desc_.signed_scales && !task_.tensor_scales.data && scaler_.has_exact_reciprocals();
  }

  // Encodes the values under work.factors.
  void encode_scaled(const float* values, const Area& band, Lookahead ahead, Workspace& work, CodeRows codes) const {
    cells_.with_spread([&](auto spread) NF_INLINE_LAMBDA {
      // Builds the encoder's input from scale(vector, its cells' factor, their factor for negative values).
      const auto rows = [&](auto scale) NF_INLINE_LAMBDA {
        return [=, cells = cells_, factors = work.factors](int row) NF_INLINE_LAMBDA {
          const float *from = values + row * cells.pitch, *own = factors[0] + cells.first_of(row);
          const float* negative = factors[1] + cells.first_of(row);
          return [=](int64_t column) NF_INLINE_LAMBDA {
            return scale(load<F32>(from + column), spread(own, column), spread(negative, column));
          };
        };
      };
      const auto scaled = [](F32 v, F32 factor, F32) NF_INLINE_LAMBDA { return v * factor; };
      const auto quotient = [](F32 v, F32 factor, F32) NF_INLINE_LAMBDA { return v / factor; };
      const auto by_sign = [](F32 v, F32 factor, F32 negative)
                               NF_INLINE_LAMBDA { return v / (bits_of(v) < 0 ? negative : factor); };

      if (desc_.signed_scales) return encoder_.encode(rows(by_sign), band, ahead, work, codes);
      if (is_given()) return encoder_.encode(rows(quotient), band, ahead, work, codes);
      // The rule gives a NaN a NaN scale, and then its code does not matter.
      if (multiplies()) return encoder_.encode<false>(rows(scaled), band, ahead, work, codes);
      encoder_.encode<false>(rows(quotient), band, ahead, work, codes);
    });
  }

  // Fills work.scale_codes, treating each cell as a block.
  void choose_scales(const float* values, const Area& band, int side, Workspace& work) const {
    const float t = tensor_scale_of(task_.tensor_scales, band.matrix);
    if (desc_.signed_scales) {
      find_signed_amax(values, band, cells_, side, work.amax);
    } else {
      find_amax(values, band, cells_, work.amax);
    }
    if (scaler_.n_candidates() == 1) return scaler_.choose(work.amax, cells_.count(band), t, 0, work.scale_codes);
    const Codec element(desc_.element);
    scaler_.search(work.amax, cells_.count(band), t,
                   {work.trial_codes, work.factors[0], work.errors, work.least_errors}, work.scale_codes,
                   [&] { find_errors(values, band, cells_, element, work.factors[0], work.errors); });
  }

  // Fills work.factors with what values are divided by, or multiplied by if `multiplies`.
  void find_factors(const float* values, const Area& band, Workspace& work) const {
    for (int side = 0; side <= desc_.signed_scales; ++side) {
      if (scales_from_ != Origin::band) {
        (is_given() ? given_ : scales_).read(band, cells_, side, work.scale_codes);
      } else {
        choose_scales(values, band, side, work);
        scales_.write(band, cells_, side, work.scale_codes);
      }
      if (multiplies()) return scaler_.reciprocals(work.scale_codes, cells_.count(band), work.factors[side]);
      scaler_.divisors(work.scale_codes, cells_.count(band), tensor_scale_of(task_.tensor_scales, band.matrix),
                       work.factors[side]);
    }
  }

  const QuantTask& task_;
  const QuantDesc& desc_;
  const Grid& grid_;
  Cells cells_;
  Hadamard hadamard_;
  Scaler scaler_;
  Encoder encoder_;
  ElementWriter elements_;
  ScaleStack scales_;
  Storage given_storage_;
  ScaleStack given_;
  Origin scales_from_;
};

// Returns whether two tasks have the same scales and codes, as those along the rows and the columns of square blocks
// do.
inline bool differ_only_in_storage(const QuantTask& a, const QuantTask& b) {
  const auto is_simple = [](const QuantTask& task) {
    return !task.given_scales.data && !task.desc->signed_scales && task.desc->hadamard_signs < 0 &&
           task.rounding.mode != RoundingMode::stochastic;
  };
  const Shape &block = a.desc->block, &other = b.desc->block;
  const Input t = a.tensor_scales, other_t = b.tensor_scales;
  return is_simple(a) && is_simple(b) && a.rounding.mode == b.rounding.mode && block.batch == other.batch &&
         block.rows == other.rows && block.columns == other.columns && t.n_bytes == other_t.n_bytes &&
         (!t.data || memcmp(t.data, other_t.data, t.n_bytes) == 0);
}

// If there are two tasks, they have the same scheme and rule.
inline void quantize(Values x, const QuantTask* tasks, int n_tasks, int n_threads) {
  const QuantTask &first = tasks[0], &last = tasks[n_tasks - 1];
  const Grid grid = grid_for(*first.desc, *last.desc);
  const Source source(x, grid);

  // If it can, the first task only stores copies of what the last one computes.
  const bool copies = n_tasks == 2 && !first.desc->elements.transposed && differ_only_in_storage(first, last);
  const ElementWriter copied_elements(*first.desc, first.elements);
  if (copies) copied_elements.prepare(n_threads), n_tasks = 1;

  const Quantizer quantizers[kMaxQuantTasks] = {{copies ? last : first, grid}, {last, grid}};
  for (int i = 0; i < n_tasks; ++i) quantizers[i].prepare(x, n_threads);

  if (quantizers[0].needs_survey() || quantizers[1].needs_survey()) {
    const Grid wide = grid_for(*first.desc, *last.desc, false);
    const Source wide_source(x, wide);
    const Quantizer surveyors[kMaxQuantTasks] = {{copies ? last : first, wide}, {last, wide}};
    wide.for_each_tile(n_threads, [&](const Area& tile, Workspace& work) {
      wide.for_each_band(tile, [&](const Area& band, const Area& next) {
        wide_source.widen_and_fetch(band, next, work.values);
        for (int i = 0; i < n_tasks; ++i) {
          if (quantizers[i].needs_survey()) surveyors[i].survey(band, work);
        }
      });
    });
  }

  grid.for_each_tile(n_threads, [&](const Area& tile, Workspace& work) {
    grid.for_each_band(tile, [&](const Area& band, const Area& next) {
      source.widen(band, work.values);
      for (int i = 0; i < n_tasks; ++i) {
        const Lookahead ahead = source.lookahead(next, i, n_tasks);
        const CodeRows codes = quantizers[i].encode(tile, band, ahead, work, work.tile_codes[i]);
        if (copies) copied_elements.write(band, codes, work);
      }
    });
    for (int i = 0; i < n_tasks; ++i) quantizers[i].finish(tile, work.tile_codes[i], work);
  });

  if (copies) {
    if (is_tiled(first.desc->scales)) clear(first.scales, n_threads);
    const ScaleStack computed(*last.desc, last.desc->scales, last.scales.data);
    ScaleStack(*first.desc, first.desc->scales, first.scales.data).copy_from(computed, n_threads);
  }
}

}  // namespace narrowfloat::NF_TARGET
