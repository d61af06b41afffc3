#include <ATen/ops/layer_norm.h>

#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

at::Tensor Norm::forward(const Pass& pass, const at::Tensor& x) const {
  at::Tensor factors = pass.parameter(weight);
  if (bias != no_parameter) return at::layer_norm(x, {x.size(1)}, factors, pass.parameter(bias), epsilon);
  // In bfloat16, the sum would round most of a small weight away.
  if (offset != 0) factors = factors.to(at::kFloat).add(offset);
  if (scale != 1) factors = factors.to(at::kFloat).mul(scale);
  return troupe::rms_norm(x, factors, epsilon);
}

}  // namespace troupe
