#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/gpu/support.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>

namespace troupe::gpu {
namespace {

Tensors rms_norm_backward(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& inverse_rms,
                          const at::Tensor& gradient) {
  const auto dy = gradient.contiguous(), dx = at::empty_like(x);
  constexpr std::int64_t max_blocks = 512;
  const auto sums = at::zeros({std::min(max_blocks, dx.size(0)), dx.size(1)}, inverse_rms.options());
  const Launch launch(dy);
  launch(simt::RmsNormBackward{launch.values(dy), launch.values(x), launch.values(weight), launch.values(dx),
                               launch.values(sums), launch.floats(inverse_rms), dx.size(0), dx.size(1), sums.size(0)});
  return {dx, sums.sum(0)};
}

Tensors swiglu_backward(const at::Tensor& gate_up, const at::Tensor& gradient) {
  const auto dy = gradient.contiguous(), dx = at::empty_like(gate_up);
  const Launch launch(dy);
  launch(simt::Swiglu{.gate_up = launch.values(gate_up),
                      .dgate_up = launch.values(dx),
                      .dy = launch.values(dy),
                      .rows = dy.size(0),
                      .width = dy.size(1)});
  return {dx};
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  const ManualGradient op({x, weight});
  const auto input = x.contiguous(), scales = weight.contiguous(), y = at::empty_like(input);
  const auto inverse_rms = at::empty({x.size(0)}, x.options().dtype(at::kFloat));
  const Launch launch(x);
  launch(simt::RmsNorm{launch.values(input), launch.values(scales), launch.values(y), launch.floats(inverse_rms),
                       x.size(0), x.size(1), static_cast<float>(epsilon)});
  return op.result(y, std::bind_front(rms_norm_backward, input, scales, inverse_rms));
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  const ManualGradient op({gate_up});
  const auto input = gate_up.contiguous(), y = at::empty({input.size(0), input.size(1) / 2}, input.options());
  const Launch launch(y);
  launch(simt::Swiglu{.gate_up = launch.values(input), .y = launch.values(y), .rows = y.size(0), .width = y.size(1)});
  return op.result(y, std::bind_front(swiglu_backward, input));
}

at::Tensor rotate(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape,
                  float direction) {
  auto y = 2 * cos.size(1) < shape.head_dim ? qkv.clone() : at::empty_like(qkv);
  const Launch launch(qkv);
  launch(simt::Rotate{.x = launch.values(qkv),
                      .y = launch.values(y),
                      .cos = launch.values(cos),
                      .sin = launch.values(sin),
                      .rows = qkv.size(0),
                      .heads = qkv.size(1) / shape.head_dim,
                      .rotated = shape.heads + shape.kv_heads,
                      .head_dim = shape.head_dim,
                      .half = cos.size(1),
                      .direction = direction});
  return y;
}

}  // namespace troupe::gpu
