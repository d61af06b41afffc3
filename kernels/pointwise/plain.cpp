#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe::plain {

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  const auto wide = widened(x);
  return wide.mul(wide.square().mean(-1, true).add(epsilon).rsqrt()).mul(weight).to(x.scalar_type());
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  const auto halves = gate_up.chunk(2, -1);
  return at::silu(halves[0]).mul(halves[1]);
}

at::Tensor activate(Activation activation, const at::Tensor& x, const at::Tensor& factor) {
  if (factor.defined()) return plain::activate(activation, x).mul(factor);
  if (activation == Activation::sigmoid) return x.sigmoid();
  if (activation == Activation::silu) return at::silu(x);
  if (activation == Activation::softplus) return at::softplus(x);
  return at::gelu(x, activation == Activation::gelu ? "none" : "tanh");
}

at::Tensor rope(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape) {
  const auto rotated = (shape.heads + shape.kv_heads) * shape.head_dim, pairs = cos.size(1);
  const auto heads = qkv.narrow(1, 0, rotated).unflatten(1, {-1, shape.head_dim});
  const auto x = heads.narrow(2, 0, pairs), y = heads.narrow(2, pairs, pairs);
  const auto c = cos.unsqueeze(1), s = sin.unsqueeze(1);
  const auto turned = at::cat({x.mul(c).sub(y.mul(s)), y.mul(c).add(x.mul(s))}, 2).to(qkv.scalar_type());
  return at::cat({at::cat({turned, heads.slice(2, 2 * pairs)}, 2).flatten(1), qkv.slice(1, rotated)}, 1);
}

}  // namespace troupe::plain
