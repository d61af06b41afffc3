#pragma once

#include <troupe/kernels/autograd.hpp>

/// These are the ops of a mixture of experts. No token is dropped, and on the CPU a row's result does not depend on its
/// batch. There they are one grouped kernel in float32, while a trainer in bfloat16 multiplies one expert at a time.
namespace troupe {

/// Sorts the rows of a pass by expert, with a copy of each row for each of its experts. Making it does not wait for the
/// device.
class Dispatch {
 public:
  /// `choices` [rows, experts of a row] are in int64, and below `experts`.
  Dispatch(const at::Tensor& choices, std::int64_t experts);

  /// The copies of each expert end at these rows.
  const at::Tensor& ends() const { return ends_; }
  /// Returns the copies of the rows of `x`.
  at::Tensor spread(const at::Tensor& x) const;
  /// Returns a column with each copy's entry of `values`, which has the shape of the choices.
  at::Tensor sorted(const at::Tensor& values) const;
  /// Adds up the copies of each row, always in one order.
  at::Tensor combine(const at::Tensor& copies) const;

 private:
  /// For each copy, these are its place among the choices and its row. `places_` has the copies of each row.
  at::Tensor order_, sources_, places_;
  at::Tensor ends_;
};

/// Multiplies each group of rows of `x` by its own of `matrices` [groups, depth, columns]. The groups end at the rows
/// `ends`, in int32, and any may be empty. It has no backward pass.
at::Tensor grouped_product(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& ends);

/// Adds transpose(left) * right of each group of rows to its own of the float32 matrices `sums`. On a GPU it waits for
/// `ends`, since LibTorch's grouped product would round the sums to bfloat16.
void add_grouped_gradient(const at::Tensor& sums, const at::Tensor& left, const at::Tensor& right,
                          const at::Tensor& ends);

/// Whether grouped_product() takes a GPU's kernel for such matrices, and so does not wait for the device.
bool has_gpu_grouped_product(std::int64_t groups, std::int64_t depth, std::int64_t columns,
                             const at::TensorOptions& options);

namespace plain {

at::Tensor grouped_product(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& ends);

}  // namespace plain

namespace gpu {

at::Tensor grouped_product(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& ends);

}  // namespace gpu

}  // namespace troupe
