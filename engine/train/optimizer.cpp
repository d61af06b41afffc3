#include <algorithm>
#include <cmath>
#include <numbers>

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/scalar_tensor.h>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/train/optimizer.hpp>

namespace troupe {

double learning_rate(const RunConfig::Trainer& settings, std::int64_t step, std::int64_t last_step,
                     std::int64_t start) {
  step -= start;
  const std::int64_t steps = settings.decay_steps.value_or(last_step) - start;
  const auto by_ratio = static_cast<std::int64_t>(std::ceil(settings.warmup_ratio * static_cast<double>(steps)));
  const std::int64_t warmup = std::max(settings.warmup_steps, by_ratio);
  const auto share = [](std::int64_t part, std::int64_t whole) {
    return part >= whole ? 1.0 : static_cast<double>(part) / static_cast<double>(whole);
  };
  if (step <= warmup) return settings.learning_rate * share(step, warmup);
  if (settings.schedule == "constant") return settings.learning_rate;
  // The first step of the decay has the full rate, and the last is one step short of 0.
  const double done = share(step - warmup - 1, steps - warmup);
  return settings.learning_rate *
         (settings.schedule == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
}

Optimizer::Optimizer(const ModelSpec& spec, const RunConfig& config, Share share, std::int64_t updates,
                     at::Device device, const std::string& prefix)
    : settings_(config.trainer), updates_(updates) {
  const auto offload = offload_folder(config, settings_.offload, "optimizer");
  for (const std::string& moment : moment_prefixes(settings_)) {
    moments_
        .emplace_back(spec, WeightOptions{.subset = Subset::trained,
                                          .share = share,
                                          .prefix = prefix + moment,
                                          .device = device,
                                          .offload = offload})
        .zero();
  }
}

void Optimizer::update(Weights& weights, const GradientSums& gradients, double rate, double scale) {
  ++updates_;
  const auto scalar = [&](double value) {
    return at::scalar_tensor(value, at::dtype(at::kFloat).device(weights.device()));
  };
  const auto step = scalar(static_cast<double>(updates_)), divisor = scalar(1 / scale);
  // One call takes all the matrices and another all the vectors, unless their moments have to come and go.
  for (const bool matrices : {true, false}) {
    const double decay = matrices ? settings_.weight_decay : 0;
    std::vector<at::Tensor> values, slopes, means, variances;
    const auto run_adamw = [&] {
      const std::vector<at::Tensor> steps(values.size(), step);
      at::_fused_adamw_(values, slopes, means, variances, {}, steps, rate, settings_.adam_beta1, settings_.adam_beta2,
                        decay, settings_.adam_epsilon, /*amsgrad=*/false, /*maximize=*/false, divisor);
      values = slopes = means = variances = {};
    };
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined() || (gradients[i].dim() > 1) != matrices) continue;
      const auto parameter = weights.tensors()[i].view(-1), gradient = gradients[i].view(-1);
      if (moments_.empty()) {
        if (decay > 0) parameter.mul_(1 - rate * decay);
        parameter.add_(gradient, -rate * scale);
        continue;
      }
      for (std::int64_t first = 0, count = 0; first < parameter.numel(); first += count) {
        const auto mean = means.emplace_back(moments_[0].fetch(i, first));
        const auto variance = variances.emplace_back(moments_[1].fetch(i, first));
        count = mean.numel();
        values.push_back(parameter.narrow(0, first, count));
        slopes.push_back(gradient.narrow(0, first, count));
        if (!moments_[0].is_offloaded()) continue;
        run_adamw();
        moments_[0].copy_in(i, first, mean);
        moments_[1].copy_in(i, first, variance);
      }
    }
    if (!values.empty()) run_adamw();
  }
}

}  // namespace troupe
