#include <cmath>
#include <functional>
#include <numeric>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/pointwise/cpu/loops.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

at::Tensor floats_of(const at::Tensor& x) { return widened(x).contiguous(); }

Tensors rms_norm_backward(const at::Tensor& input, const at::Tensor& scales, const at::Tensor& inverse_rms,
                          const at::Tensor& gradient) {
  const auto dy = floats_of(gradient), wide = floats_of(input);
  const auto rows = dy.size(0), width = dy.size(1);
  // The blocks of rows are fixed, so that the order of the weight's sum does not depend on the threads.
  constexpr std::int64_t block_rows = 64;
  auto dx = at::empty_like(dy);
  auto sums = at::zeros({divide_up(rows, block_rows), width}, dy.options());
  const auto *grad = dy.const_data_ptr<float>(), *x = wide.const_data_ptr<float>();
  const auto *scale = scales.const_data_ptr<float>(), *inverse = inverse_rms.const_data_ptr<float>();
  auto *out = dx.data_ptr<float>(), *sum = sums.data_ptr<float>();
  parallel_rows(sums.size(0), block_rows * width, [&](std::int64_t block) {
    for (auto row = block * block_rows; row < std::min(rows, (block + 1) * block_rows); ++row) {
      cpu::rms_norm_backward(grad + row * width, x + row * width, scale, inverse[row], width, out + row * width,
                             sum + block * width);
    }
  });
  return {dx, sums.sum(0)};
}

at::Tensor cpu_rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  const ManualGradient op({input, weight});
  const auto x = floats_of(input), scales = floats_of(weight);
  const auto width = x.size(1);
  const auto y = at::empty_like(x), inverse_rms = at::empty({x.size(0)}, x.options());
  const auto *in = x.const_data_ptr<float>(), *scale = scales.const_data_ptr<float>();
  auto *out = y.data_ptr<float>(), *inverse = inverse_rms.data_ptr<float>();
  parallel_rows(x.size(0), width, [&](std::int64_t row) {
    inverse[row] = cpu::rms_norm(in + row * width, scale, static_cast<float>(epsilon), width, out + row * width);
  });
  return op.result(y.to(input.scalar_type()), std::bind_front(rms_norm_backward, input, scales, inverse_rms));
}

Tensors swiglu_backward(const at::Tensor& input, const at::Tensor& gradient) {
  const auto gate_up = floats_of(input), dy = floats_of(gradient);
  const auto width = dy.size(1);
  auto dx = at::empty_like(gate_up);
  const auto *grad = dy.const_data_ptr<float>(), *in = gate_up.const_data_ptr<float>();
  auto* out = dx.data_ptr<float>();
  parallel_rows(dy.size(0), width, [&](std::int64_t row) {
    cpu::swiglu_backward(grad + row * width, in + 2 * row * width, width, out + 2 * row * width);
  });
  return {dx};
}

at::Tensor cpu_swiglu(const at::Tensor& input) {
  const ManualGradient op({input});
  const auto gate_up = floats_of(input);
  const auto width = gate_up.size(1) / 2;
  const auto y = at::empty({gate_up.size(0), width}, gate_up.options());
  const auto* in = gate_up.const_data_ptr<float>();
  auto* out = y.data_ptr<float>();
  parallel_rows(y.size(0), width,
                [&](std::int64_t row) { cpu::swiglu(in + 2 * row * width, width, out + row * width); });
  return op.result(y.to(input.scalar_type()), std::bind_front(swiglu_backward, input));
}

/// The inputs of activate() in float32, whose rows may lie any distance apart.
struct ActivatedRows {
  ActivatedRows(Activation function, const Tensors& inputs) : activation(function) {
    for (const at::Tensor& input : inputs) wide.push_back(input.stride(1) == 1 ? widened(input) : floats_of(input));
  }

  cpu::Activated operator[](std::int64_t row) const {
    const auto start = [&](const at::Tensor& x) { return x.const_data_ptr<float>() + row * x.stride(0); };
    return {activation, start(wide[0]), wide.size() > 1 ? start(wide[1]) : nullptr,
            static_cast<std::size_t>(wide[0].size(1))};
  }

  Activation activation;
  Tensors wide;
};

Tensors activate_backward(Activation activation, const Tensors& inputs, const at::Tensor& gradient) {
  const ActivatedRows rows(activation, inputs);
  const auto dy = floats_of(gradient);
  Tensors dx(inputs.size());
  for (at::Tensor& one : dx) one = at::empty_like(dy);
  parallel_rows(dy.size(0), dy.size(1), [&](std::int64_t row) {
    const auto start = [&](const at::Tensor& x) { return x.data_ptr<float>() + row * dy.size(1); };
    cpu::activate_backward(rows[row], start(dy), start(dx.front()), start(dx.back()));
  });
  return dx;
}

at::Tensor cpu_activate(Activation activation, const Tensors& inputs) {
  const ManualGradient op(inputs);
  const ActivatedRows rows(activation, inputs);
  const auto y = at::empty(inputs[0].sizes(), at::kFloat);
  parallel_rows(y.size(0), y.size(1),
                [&](std::int64_t row) { cpu::activate(rows[row], y.data_ptr<float>() + row * y.size(1)); });
  return op.result(y.to(inputs[0].scalar_type()), std::bind_front(activate_backward, activation, inputs));
}

at::Tensor cpu_rotate(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape,
                      float direction) {
  const auto x = widened(qkv), y = at::empty_like(x);
  const auto width = x.size(1), pairs = cos.size(1), rotated = (shape.heads + shape.kv_heads) * shape.head_dim;
  const auto *in = x.const_data_ptr<float>(), *c = cos.const_data_ptr<float>(), *s = sin.const_data_ptr<float>();
  auto* out = y.data_ptr<float>();
  parallel_rows(x.size(0), width, [&](std::int64_t row) {
    std::copy_n(in + row * width, width, out + row * width);
    for (auto head = row * width; head < row * width + rotated; head += shape.head_dim)
      cpu::rotate(in + head, c + row * pairs, s + row * pairs, direction, pairs, out + head);
  });
  return y.to(qkv.scalar_type());
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  TORCH_CHECK(x.dim() == 2 && weight.numel() == x.size(1), "rms_norm needs [rows, n] and [n], got ", x.sizes(), " and ",
              weight.sizes());
  const Implementation chosen = choose(gpu::Op::rms_norm, x.options());
  if (chosen == Implementation::plain) return plain::rms_norm(x, weight, epsilon);
  return (chosen == Implementation::gpu ? gpu::rms_norm : cpu_rms_norm)(x, weight, epsilon);
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  TORCH_CHECK(gate_up.dim() == 2 && gate_up.size(1) % 2 == 0, "swiglu needs [rows, 2n], got ", gate_up.sizes());
  const Implementation chosen = choose(gpu::Op::swiglu, gate_up.options());
  if (chosen == Implementation::plain) return plain::swiglu(gate_up);
  return (chosen == Implementation::gpu ? gpu::swiglu : cpu_swiglu)(gate_up);
}

at::Tensor activate(Activation activation, const at::Tensor& x, const at::Tensor& factor) {
  TORCH_CHECK(x.dim() == 2 && (!factor.defined() || factor.sizes() == x.sizes()),
              "activate needs [rows, n] for both, got ", x.sizes());
  if (choose(gpu::Op::swiglu, x.options(), {.gpu = false}) == Implementation::cpu) {
    return cpu_activate(activation, factor.defined() ? Tensors{x, factor} : Tensors{x});
  }
  if (!factor.defined()) return plain::activate(activation, x);
  // Like the kernel, it then keeps only its inputs.
  return checkpointed([activation](const Tensors& in) { return plain::activate(activation, in[0], in[1]); },
                      {x, factor})
      .value;
}

at::Tensor rope(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape) {
  TORCH_CHECK(qkv.size(1) == shape.qkv_width() && cos.size(0) == qkv.size(0) && 2 * cos.size(1) <= shape.head_dim &&
                  sin.sizes() == cos.sizes(),
              "rope needs an angle per row and pair of dimensions, got ", cos.sizes(), " for ", qkv.sizes());
  const Implementation chosen = choose(gpu::Op::rope, qkv.options());
  if (chosen == Implementation::plain) return plain::rope(qkv, cos, sin, shape);
  return rope_by(chosen == Implementation::gpu ? gpu::rotate : cpu_rotate, qkv, cos.contiguous(), sin.contiguous(),
                 shape);
}

at::Tensor rope_by(Rotation* rotate, const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin,
                   HeadShape shape) {
  const ManualGradient op({qkv});
  // A rotation's transpose turns the other way.
  return op.result(rotate(qkv.contiguous(), cos, sin, shape, 1),
                   [=](const at::Tensor& dy) { return Tensors{rotate(dy.contiguous(), cos, sin, shape, -1)}; });
}

double sum_of_squares(const Tensors& all) {
  double sum = 0;
  Tensors norms;
  for (const at::Tensor& x : all) {
    if (x.is_cpu()) {
      sum += sum_of_squares(x);
    } else {
      // It is a tree of float32 sums, since a copy in double precision would take twice a gradient's memory.
      norms.push_back(at::linalg_vector_norm(widened(x)));
    }
  }
  return norms.empty() ? sum : sum_of_squares(at::stack(norms).cpu().to(at::kDouble));
}

double sum_of_squares(const at::Tensor& x) {
  if (!x.is_cpu()) return sum_of_squares(Tensors{x});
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
