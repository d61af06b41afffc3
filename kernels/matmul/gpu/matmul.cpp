#include <limits>

#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/matmul/matmul.hpp>

namespace troupe::gpu {
namespace {

bool has_rows(const at::Tensor& x) { return x.stride(1) == 1 && x.stride(0) >= x.size(1); }

int narrowed(std::int64_t size) {
  TORCH_CHECK(size <= std::numeric_limits<int>::max(), "matmul_into cannot take a side of ", size);
  return static_cast<int>(size);
}

/// Rows in memory are to BLAS the transpose, which is what it is asked for. `x` becomes a copy if it has to.
Gemm::Operand operand_of(at::Tensor& x) {
  if (has_rows(x)) return {x.const_data_ptr(), narrowed(x.stride(0)), false};
  if (has_rows(x.t())) return {x.const_data_ptr(), narrowed(x.stride(1)), true};
  x = x.contiguous();
  return {x.const_data_ptr(), narrowed(x.size(1)), false};
}

}  // namespace

void matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate) {
  const std::int64_t rows = left.size(0), depth = left.size(1), columns = right.size(1);
  const auto is_factor = [&](const at::Tensor& x) { return x.device() == out.device() && x.dtype() == at::kBFloat16; };
  TORCH_CHECK(right.size(0) == depth && out.size(0) == rows && out.size(1) == columns && is_factor(left) &&
                  is_factor(right) && (out.is_contiguous() || has_rows(out)),
              "matmul_into cannot put ", left.sizes(), " times ", right.sizes(), " into ", out.sizes());
  if (depth == 0 && !accumulate) out.zero_();
  if (depth == 0 || out.numel() == 0) return;
  at::Tensor a = right, b = left;
  driver()->multiply(out.device(),
                     {narrowed(columns), narrowed(rows), narrowed(depth), operand_of(a), operand_of(b),
                      out.data_ptr<float>(), narrowed(has_rows(out) ? out.stride(0) : columns), accumulate});
}

}  // namespace troupe::gpu
