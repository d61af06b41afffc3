#include <algorithm>
#include <cmath>
#include <numeric>

#include <ATen/Functions.h>

#include <troupe/engine/train/gradients.hpp>
#include <troupe/io/error.hpp>
#include <troupe/kernels/ops.hpp>

namespace troupe {
namespace {

/// So that each gradient starts on a cache line, as one of its own would.
std::int64_t padded(std::int64_t values) { return (values + 15) / 16 * 16; }

}  // namespace

Gradients::Gradients(const std::vector<at::Tensor>& parameters, const std::vector<std::size_t>& stages,
                     const RunConfig::Trainer& settings, Collectives* ranks)
    : ranks_(ranks), bucket_values_(std::llround(settings.gradient_bucket_mib * (1 << 20) / sizeof(float))) {
  ensure(bucket_values_ > 0, "a bucket holds a value");
  std::vector<std::size_t> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) { return stages[i]; });
  std::int64_t values = 0;
  for (const at::Tensor& parameter : parameters) values += padded(parameter.numel());
  if (ranks != nullptr) buckets_ = at::zeros({values}, parameters.front().options().requires_grad(false));

  std::int64_t first = 0;
  for (const std::size_t i : order) {
    const at::Tensor& parameter = parameters[i];
    Entry entry{.stage = stages[i], .first = first};
    if (ranks != nullptr) {
      (settings.gradient_as_bucket_view ? entry.gradient : entry.copy) =
          buckets_.narrow(0, first, parameter.numel()).view_as(parameter);
    }
    if (!entry.gradient.defined()) entry.gradient = at::zeros_like(parameter);
    parameter.requires_grad_().mutable_grad() = entry.gradient;
    entries_.push_back(std::move(entry));
    first += padded(parameter.numel());
  }
}

void Gradients::start_sum(std::size_t stage) {
  for (; filled_ < entries_.size() && entries_[filled_].stage >= stage; ++filled_) {
    const Entry& entry = entries_[filled_];
    if (entry.copy.defined()) entry.copy.copy_(entry.gradient);
  }
  const std::int64_t all = buckets_.numel(), ready = filled_ < entries_.size() ? entries_[filled_].first : all;
  while (started_ < all) {
    const std::int64_t end = std::min(started_ + bucket_values_, all);
    if (end > ready) break;
    ranks_->start_sum({buckets_.data_ptr<float>() + started_, static_cast<std::size_t>(end - started_)},
                      std::make_shared<at::Tensor>(buckets_));
    started_ = end;
  }
}

void Gradients::finish_sum() {
  start_sum(0);
  ranks_->wait();
  for (const Entry& entry : entries_) {
    if (entry.copy.defined()) entry.gradient.copy_(entry.copy);
  }
  filled_ = 0;
  started_ = 0;
}

double Gradients::norm() const {
  double squares = 0;
  for (const Entry& entry : entries_) squares += sum_of_squares(entry.gradient);
  return std::sqrt(squares);
}

void Gradients::zero() {
  for (const Entry& entry : entries_) entry.gradient.zero_();
}

}  // namespace troupe
