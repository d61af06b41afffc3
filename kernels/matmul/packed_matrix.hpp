#pragma once

#include <ATen/core/Tensor.h>

namespace troupe {

/// A weight [outputs, inputs] on the CPU, laid out for decoding: panels of `panel_width` outputs, each read once
/// from front to back. A BLAS repacks its weight on every call, which costs more than the product at small batches.
///
/// It is stored in float32, bfloat16, float16 or int8, and always multiplies in float32. So a weight that is exact in
/// 16 bits gives the same result from half the memory.
class PackedMatrix {
 public:
  /// Copies share their `storage`, which has stored_values() of its type. The outputs may be those of several `groups`,
  /// each of which is a matrix of its own and starts a panel.
  PackedMatrix(std::int64_t outputs, std::int64_t inputs, const at::Tensor& storage, std::int64_t groups = 1);
  static std::int64_t stored_values(std::int64_t outputs, std::int64_t inputs, at::ScalarType type,
                                    std::int64_t groups = 1);

  /// Stores consecutive elements of the row-major matrix, or of its transpose if `input_major`, from element `first`
  /// on. It does not work in int8, which only quantize() fills. `values` is a contiguous vector of any floating type.
  void store(std::int64_t first, const at::Tensor& values, bool input_major);
  /// Reads elements into `values`, as the reverse of store().
  void read(std::int64_t first, const at::Tensor& values, bool input_major) const;
  /// Fills a matrix in int8 with the rounded values of `exact`.
  void quantize(const PackedMatrix& exact);

  /// Returns x [rows, inputs] times the transposed matrix. A row's result depends on neither its batch nor the threads.
  /// With groups, `ends` is as in grouped_product().
  at::Tensor multiply(const at::Tensor& x, const at::Tensor& ends = {}) const;

  /// Returns the rows `ids`, so that a tied embedding needs no second copy.
  at::Tensor rows(const at::Tensor& ids) const;

  const at::Tensor& storage() const { return panels_; }

 private:
  std::byte* address(std::int64_t output, std::int64_t input) const;
  /// Calls copy(index, packed, outputs, inputs) for blocks of one panel each that cover `count` elements from `first`.
  /// `index` is where the block starts among those elements, and `packed` where it does in the panel.
  template <class Copy>
  void each_block(std::int64_t first, std::int64_t count, bool input_major, const Copy& copy) const;

  std::int64_t outputs_, inputs_, group_outputs_;
  at::Tensor panels_;  // [panels, the values of one]
};

}  // namespace troupe
