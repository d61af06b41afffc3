#include <ATen/ops/empty.h>

#include <troupe/kernels/gpu/support.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe::gpu {

at::Tensor draw_tokens(const at::Tensor& logits, const at::Tensor& orders) {
  const auto count = static_cast<std::int64_t>(orders.nbytes() / sizeof(DrawOrder));
  const at::Tensor dense = logits.contiguous();
  at::Tensor drawn = at::empty({count, sizeof(Draw)}, logits.options().dtype(at::kByte));
  const Launch launch(dense);
  launch(simt::DrawTokens{launch.floats(dense), static_cast<int>(dense.size(1)),
                          launch.address<const DrawOrder>(orders), launch.address<Draw>(drawn), count});
  return drawn;
}

}  // namespace troupe::gpu
