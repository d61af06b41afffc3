#pragma once

#include <ATen/core/Tensor.h>

namespace troupe {

/// out = left * right, or with `accumulate` out += left * right. Without gradients.
void matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate = false);

/// The same with Troupe's own CPU kernel, for fp32 matrices that are contiguous along one side.
void cpu_matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate);

}  // namespace troupe
