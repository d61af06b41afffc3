#include <ATen/ops/empty.h>

#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/gpu/simt/kernels.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe::gpu {

std::vector<Draw> draw_tokens(const at::Tensor& logits, std::span<const DrawOrder> orders) {
  std::vector<Draw> draws(orders.size());
  if (draws.empty()) return draws;
  // The model is still running, and a copy that waited for it would leave the GPU idle until the launch below.
  const auto dense = logits.contiguous(), sent = upload(std::as_bytes(orders), at::kByte, logits.device());
  const auto host = borrow(std::as_bytes(std::span(draws)), at::kByte), drawn = at::empty(host.sizes(), sent.options());
  driver()->launch(logits.device(),
                   simt::Kernel{simt::DrawTokens{dense.const_data_ptr<float>(), static_cast<int>(dense.size(1)),
                                                 static_cast<const DrawOrder*>(sent.const_data_ptr()),
                                                 static_cast<Draw*>(drawn.data_ptr()), std::ssize(orders)}});
  host.copy_(drawn);
  return draws;
}

}  // namespace troupe::gpu
