#include <cmath>

#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include "bench.hpp"
#include <troupe/engine/config/device.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/head/head.hpp>

namespace troupe::bench {
namespace {

constexpr double temperature = 1.5;
// It is 85% of what an H100 reaches in a large product.
constexpr double goal_flops = 0.85 * 798e12;

struct Shape {
  std::int64_t tokens, width, vocabulary;
};

at::Tensor loss_of(const TokenScores& scores) { return scores.logprob.sum().add(scores.entropy.sum(), 0.01); }

class Problem {
 public:
  Problem(Shape shape, const at::TensorOptions& options)
      : hidden_(at::randn({shape.tokens, shape.width}, options)),
        weight_(at::randn({shape.vocabulary, shape.width}, options).mul_(3 / std::sqrt(shape.width))),
        targets_(at::randint(shape.vocabulary, {shape.tokens}, options.dtype(at::kLong))),
        sums_(at::zeros(weight_.sizes(), options.dtype(at::kFloat))) {}

  at::Tensor fused(bool use_tma, bool backward) const {
    HeadGradient gradient{[](std::int64_t, const TokenScores& scores) { return loss_of(scores); }, sums_};
    return linear_cross_entropy(hidden_, weight_, targets_, temperature, backward ? &gradient : nullptr, {}, use_tma)
        .logprob;
  }

  at::Tensor in_tall_tiles(bool backward) const {
    HeadGradient gradient{[](std::int64_t, const TokenScores& scores) { return loss_of(scores); }, sums_};
    return gpu::linear_cross_entropy(hidden_, weight_, targets_, temperature, backward ? &gradient : nullptr, {},
                                     {gpu::HeadOptions::Method::tall_tiles})
        .logprob;
  }

  /// Computes the head as one would write it with whole logits. The weight's gradient stays in the weight's type, which
  /// favours it.
  at::Tensor plain(bool backward) const {
    const auto x = hidden_.detach().requires_grad_(backward), matrix = weight_.detach().requires_grad_(backward);
    const auto all = x.mm(matrix.t()).div_(temperature).log_softmax(1, at::kFloat);
    const TokenScores scores{all.gather(1, targets_.unsqueeze(1)).squeeze(1), all.exp().mul(all).sum(1).neg()};
    if (backward) loss_of(scores).backward();
    return scores.logprob.detach();
  }

 private:
  at::Tensor hidden_, weight_, targets_, sums_;
};

/// Forward / backward, and on a GPU the peak beside the inputs and the weight's float32 gradient.
std::string measure(c10::Device device, const std::function<void(bool backward)>& pass) {
  const auto peak_mib = [&] { return device.is_cpu() ? 0 : gpu::driver()->memory(device).peak_tensors_mib; };
  gpu::release_cached(device);
  const double before = peak_mib();
  const double forward = seconds_on(device, [&] { pass(false); }), both = seconds_on(device, [&] { pass(true); });
  return fmt::format("{:.2f} / {:.2f} ms in {:.0f} MiB", 1e3 * forward, 1e3 * (both - forward), peak_mib() - before);
}

}  // namespace

void time_output_layer(const Setting& setting) {
  const c10::Device device = setting.device;
  const c10::ScalarType type = trainer_type(setting.config);
  std::vector<Shape> shapes{
      {1937, 3584, 152064}, {2169, 896, 151936}, {1530, 2048, 32256}, {1388, 4096, 102400}, {8192, 4096, 102400}};
  if (setting.small) shapes = {{5, 16, 40}};
  for (const Shape shape : shapes) {
    const Problem problem(shape, at::dtype(type).device(device));
    const auto fused = [&](bool use_tma) {
      return measure(device, [&](bool backward) { problem.fused(use_tma, backward); });
    };
    const bool has_tiles = !device.is_cpu() && gpu::why_no_tiles(shape.width, type, device).empty();
    const double goal_ms = 2e3 * static_cast<double>(shape.tokens * shape.width * shape.vocabulary) / goal_flops;
    const auto gap = problem.fused(true, false).sub(problem.fused(false, false)).abs().max().item<double>();
    report(fmt::format("{} x {} x {}: goal {:.2f} / {:.2f} ms; TMA on {}; TMA off {}; LibTorch {}; on - off {:.1e}",
                       shape.tokens, shape.width, shape.vocabulary, goal_ms, 3 * goal_ms,
                       has_tiles ? fused(true) : "not used", fused(false),
                       measure(device, [&](bool backward) { problem.plain(backward); }), gap));
    if (!has_tiles) continue;
    report(fmt::format("the same in tiles of 128 x 192: {}; off by {:.1e}",
                       measure(device, [&](bool backward) { problem.in_tall_tiles(backward); }),
                       problem.in_tall_tiles(false).sub(problem.fused(false, false)).abs().max().item<double>()));
  }
}

}  // namespace troupe::bench
