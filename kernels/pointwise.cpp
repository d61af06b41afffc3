#include <cmath>
#include <functional>
#include <numeric>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/autograd.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/gpu/ops.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& weight,
                            double epsilon) {
    const auto x = widened(input), scales = widened(weight);
    const auto width = x.size(1);
    auto y = at::empty_like(x);
    auto inverse_rms = at::empty({x.size(0)}, x.options());
    const auto *in = x.const_data_ptr<float>(), *scale = scales.const_data_ptr<float>();
    auto *out = y.data_ptr<float>(), *inverse = inverse_rms.data_ptr<float>();
    parallel_rows(x.size(0), width, [&](std::int64_t row) {
      inverse[row] = cpu::rms_norm(in + row * width, scale, static_cast<float>(epsilon), width, out + row * width);
    });
    context->save_for_backward({input, weight, inverse_rms});
    return y.to(input.scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    const auto dy = widened(grads[0]).contiguous(), input = widened(saved[0]), scales = widened(saved[1]);
    const auto rows = dy.size(0), width = dy.size(1);
    // Fixed blocks of rows, so that the order of the weight's sum does not depend on the threads.
    constexpr std::int64_t block_rows = 64;
    auto dx = at::empty_like(dy);
    auto sums = at::zeros({divide_up(rows, block_rows), width}, dy.options());
    const auto *grad = dy.const_data_ptr<float>(), *x = input.const_data_ptr<float>();
    const auto *scale = scales.const_data_ptr<float>(), *inverse = saved[2].const_data_ptr<float>();
    auto *out = dx.data_ptr<float>(), *sum = sums.data_ptr<float>();
    parallel_rows(sums.size(0), block_rows * width, [&](std::int64_t block) {
      for (auto row = block * block_rows; row < std::min(rows, (block + 1) * block_rows); ++row) {
        cpu::rms_norm_backward(grad + row * width, x + row * width, scale, inverse[row], width, out + row * width,
                               sum + block * width);
      }
    });
    return {dx, sums.sum(0), {}};
  }
};

struct Swiglu : torch::autograd::Function<Swiglu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input) {
    const auto gate_up = widened(input);
    const auto width = gate_up.size(1) / 2;
    auto y = at::empty({gate_up.size(0), width}, gate_up.options());
    const auto* in = gate_up.const_data_ptr<float>();
    auto* out = y.data_ptr<float>();
    parallel_rows(y.size(0), width,
                  [&](std::int64_t row) { cpu::swiglu(in + 2 * row * width, width, out + row * width); });
    context->save_for_backward({input});
    return y.to(input.scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto gate_up = widened(context->get_saved_variables()[0]), dy = widened(grads[0]).contiguous();
    const auto width = dy.size(1);
    auto dx = at::empty_like(gate_up);
    const auto *grad = dy.const_data_ptr<float>(), *in = gate_up.const_data_ptr<float>();
    auto* out = dx.data_ptr<float>();
    parallel_rows(dy.size(0), width, [&](std::int64_t row) {
      cpu::swiglu_backward(grad + row * width, in + 2 * row * width, width, out + 2 * row * width);
    });
    return {dx};
  }
};

at::Tensor rotate(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin, std::int64_t heads,
                  float direction) {
  const auto x = widened(input);
  const auto width = x.size(1), half = cos.size(1), rotated = heads * 2 * half;
  auto y = at::empty_like(x);
  const auto *in = x.const_data_ptr<float>(), *c = cos.const_data_ptr<float>(), *s = sin.const_data_ptr<float>();
  auto* out = y.data_ptr<float>();
  parallel_rows(x.size(0), width, [&](std::int64_t row) {
    cpu::rotate(in + row * width, c + row * half, s + row * half, direction, heads, half, out + row * width);
    std::copy_n(in + row * width + rotated, width - rotated, out + row * width + rotated);
  });
  return y.to(input.scalar_type());
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  TORCH_CHECK(x.dim() == 2 && weight.numel() == x.size(1), "rms_norm needs [rows, n] and [n], got ", x.sizes(), " and ",
              weight.sizes());
  if (gpu::takes(gpu::Op::rms_norm, x)) return gpu::rms_norm(x, weight, epsilon);
  if (!has_cpu_kernels(x)) return plain::rms_norm(x, weight, epsilon);
  return RmsNorm::apply(x.contiguous(), weight.contiguous(), epsilon);
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  TORCH_CHECK(gate_up.dim() == 2 && gate_up.size(1) % 2 == 0, "swiglu needs [rows, 2n], got ", gate_up.sizes());
  if (gpu::takes(gpu::Op::swiglu, gate_up)) return gpu::swiglu(gate_up);
  return has_cpu_kernels(gate_up) ? Swiglu::apply(gate_up.contiguous()) : plain::swiglu(gate_up);
}

at::Tensor rope(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape) {
  TORCH_CHECK(qkv.size(1) == shape.qkv_width() && cos.size(0) == qkv.size(0) && 2 * cos.size(1) == shape.head_dim &&
                  sin.sizes() == cos.sizes(),
              "rope needs an angle per row and pair of dimensions, got ", cos.sizes(), " for ", qkv.sizes());
  if (gpu::takes(gpu::Op::rope, qkv)) return gpu::rope(qkv, cos, sin, shape);
  if (!has_cpu_kernels(qkv)) return plain::rope(qkv, cos, sin, shape);
  return Rope<rotate>::apply(qkv.contiguous(), cos.contiguous(), sin.contiguous(), shape.heads + shape.kv_heads);
}

double sum_of_squares(const at::Tensor& x) {
  // A tree of float32 sums, since a copy in double precision would take twice a gradient's memory.
  if (!x.is_cpu()) return std::pow(at::linalg_vector_norm(widened(x)).item<double>(), 2);
  if (x.scalar_type() != at::kFloat || !x.is_contiguous()) {
    return x.to(at::kDouble).square().sum().item<double>();
  }
  const auto* data = x.const_data_ptr<float>();
  constexpr std::int64_t piece = 1 << 16;
  std::vector<double> sums(divide_up(x.numel(), piece));
  parallel_rows(std::ssize(sums), piece, [&](std::int64_t i) {
    sums[i] = cpu::sum_of_squares(data + i * piece, std::min(piece, x.numel() - i * piece));
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace troupe
