#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/autograd.hpp>
#include <troupe/kernels/gpu/support.hpp>

namespace troupe::gpu {
namespace {

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight, double epsilon) {
    auto y = at::empty_like(x);
    const auto inverse_rms = at::empty({x.size(0)}, x.options().dtype(at::kFloat));
    const Launch launch(x);
    launch(simt::RmsNorm{launch.values(x), launch.values(weight), launch.values(y), launch.floats(inverse_rms),
                         x.size(0), x.size(1), static_cast<float>(epsilon)});
    context->save_for_backward({x, weight, inverse_rms});
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    const auto dy = grads[0].contiguous(), dx = at::empty_like(saved[0]);
    constexpr std::int64_t max_blocks = 512;
    const auto sums = at::zeros({std::min(max_blocks, dx.size(0)), dx.size(1)}, saved[2].options());
    const Launch launch(dy);
    launch(simt::RmsNormBackward{launch.values(dy), launch.values(saved[0]), launch.values(saved[1]), launch.values(dx),
                                 launch.values(sums), launch.floats(saved[2]), dx.size(0), dx.size(1), sums.size(0)});
    return {dx, sums.sum(0), {}};
  }
};

struct Swiglu : torch::autograd::Function<Swiglu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate_up) {
    auto y = at::empty({gate_up.size(0), gate_up.size(1) / 2}, gate_up.options());
    const Launch launch(y);
    launch(
        simt::Swiglu{.gate_up = launch.values(gate_up), .y = launch.values(y), .rows = y.size(0), .width = y.size(1)});
    context->save_for_backward({gate_up});
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto gate_up = context->get_saved_variables()[0], dy = grads[0].contiguous(), dx = at::empty_like(gate_up);
    const Launch launch(dy);
    launch(simt::Swiglu{.gate_up = launch.values(gate_up),
                        .dgate_up = launch.values(dx),
                        .dy = launch.values(dy),
                        .rows = dy.size(0),
                        .width = dy.size(1)});
    return {dx};
  }
};

at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, std::int64_t rotated,
                  float direction) {
  auto y = at::empty_like(x);
  const Launch launch(x);
  launch(simt::Rotate{{},
                      launch.values(x),
                      launch.values(y),
                      launch.values(cos),
                      launch.values(sin),
                      x.size(0),
                      x.size(1) / (2 * cos.size(1)),
                      rotated,
                      cos.size(1),
                      direction});
  return y;
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  return RmsNorm::apply(x.contiguous(), weight.contiguous(), epsilon);
}

at::Tensor swiglu(const at::Tensor& gate_up) { return Swiglu::apply(gate_up.contiguous()); }

at::Tensor rope(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape) {
  return Rope<rotate>::apply(qkv.contiguous(), cos.contiguous(), sin.contiguous(), shape.heads + shape.kv_heads);
}

}  // namespace troupe::gpu
