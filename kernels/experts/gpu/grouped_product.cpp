#include <ATen/ops/_grouped_mm.h>

#include <troupe/kernels/experts/experts.hpp>

namespace troupe::gpu {

at::Tensor grouped_product(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& ends) {
  return at::_grouped_mm(x, matrices, ends);
}

}  // namespace troupe::gpu
