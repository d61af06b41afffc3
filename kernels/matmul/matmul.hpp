#pragma once

#include <ATen/core/Tensor.h>

namespace troupe {

/// Whether the CPU's products of bfloat16 into float32 take their factors as they are. If not, they widen them.
bool multiplies_bfloat16();

/// Computes out = left * right, or with `accumulate` out += left * right, without gradients. With bfloat16 factors,
/// `out` may be float32.
void matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate = false);

/// Returns left * right, in their type.
at::Tensor product(const at::Tensor& left, const at::Tensor& right);

/// Runs matmul_into() with Troupe's own CPU kernel, for fp32 matrices that are contiguous along one side.
void cpu_matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate);

namespace gpu {

/// The factors are bfloat16, and `out` is float32 with its rows contiguous.
void matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate);

}  // namespace gpu
}  // namespace troupe
