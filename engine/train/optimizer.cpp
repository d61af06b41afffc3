#include <algorithm>
#include <cmath>
#include <numbers>

#include <ATen/Functions.h>
#include <c10/core/GradMode.h>

#include <troupe/engine/train/optimizer.hpp>

namespace troupe {

double learning_rate(const RunConfig::Trainer& settings, std::int64_t step, std::int64_t last_step) {
  const std::int64_t warmup = settings.warmup_steps;
  const auto share = [](std::int64_t part, std::int64_t whole) {
    return part >= whole ? 1.0 : static_cast<double>(part) / static_cast<double>(whole);
  };
  if (step <= warmup) return settings.learning_rate * share(step, warmup);
  if (settings.schedule == "constant") return settings.learning_rate;
  // The first step of the decay has the full rate, and the last is one step short of 0.
  const double done = share(step - warmup - 1, settings.decay_steps.value_or(last_step) - warmup);
  return settings.learning_rate *
         (settings.schedule == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
}

std::vector<std::string> moment_prefixes(const RunConfig::Trainer& settings) {
  if (settings.optimizer == "sgd") return {};
  return {"exp_avg/", "exp_avg_sq/"};
}

Optimizer::Optimizer(const RunConfig::Trainer& settings, Weights& weights, std::int64_t updates)
    : settings_(settings), weights_(weights), updates_(updates) {
  for (const std::string& prefix : moment_prefixes(settings)) {
    moments_.push_back({prefix, Weights(weights.spec(), Weights::Layout::plain, weights.device())});
    for (const at::Tensor& values : moments_.back().values.tensors()) values.zero_();
  }
}

void Optimizer::update(double rate, double scale) {
  const c10::NoGradGuard no_gradients;
  ++updates_;
  const auto scalar = [&](double value) {
    return at::scalar_tensor(value, at::dtype(at::kFloat).device(weights_.device()));
  };
  const auto step = scalar(static_cast<double>(updates_)), divisor = scalar(1 / scale);
  for (std::size_t i = 0; i < weights_.tensors().size(); ++i) {
    const at::Tensor& parameter = weights_.tensors()[i];
    const double decay = parameter.dim() > 1 ? settings_.weight_decay : 0;
    if (moments_.empty()) {
      if (decay > 0) parameter.mul_(1 - rate * decay);
      parameter.add_(parameter.grad(), -rate * scale);
    } else {
      at::_fused_adamw_({parameter}, {parameter.grad()}, {moments_[0].values.tensors()[i]},
                        {moments_[1].values.tensors()[i]}, {}, {step}, rate, settings_.adam_beta1, settings_.adam_beta2,
                        decay, settings_.adam_epsilon, /*amsgrad=*/false, /*maximize=*/false, divisor);
    }
  }
}

}  // namespace troupe
