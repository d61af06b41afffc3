#include <algorithm>
#include <cmath>

#include <ATen/ops/zeros.h>

#include <troupe/engine/train/gradients.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

class BucketedGradients final : public Gradients {
 public:
  BucketedGradients(const ModelSpec& spec, const RunConfig::Trainer& settings, Collectives* replicas, at::Device device)
      : replicas_(replicas), bucket_values_(std::llround(settings.gradient_bucket_mib * (1 << 20) / sizeof(float))) {
    ensure(bucket_values_ > 0, "a bucket holds a value");
    const auto floats = at::dtype(at::kFloat).device(device);
    const std::int64_t values = lay_out(spec);
    if (replicas != nullptr) buckets_ = at::zeros({values}, floats);
    whole_.resize(spec.parameters.size());
    for (Entry& entry : entries_) {
      const ParameterSpec& parameter = spec.parameters[entry.parameter];
      at::Tensor& gradient = whole_[entry.parameter];
      if (replicas != nullptr) {
        (settings.gradient_as_bucket_view ? gradient : entry.copy) =
            buckets_.narrow(0, entry.first, parameter.rows() * parameter.columns()).view(parameter.shape);
      }
      if (!gradient.defined()) gradient = at::zeros(parameter.shape, floats);
    }
    own_ = whole_;
  }

  void enter(std::size_t /*stage*/) override {}

  /// Starts on the buckets that hold only gradients of this stage and above.
  void leave(std::size_t stage, bool last) override {
    if (!last || replicas_ == nullptr) return;
    for (; filled_ < entries_.size() && entries_[filled_].stage >= stage; ++filled_) {
      const Entry& entry = entries_[filled_];
      if (entry.copy.defined()) entry.copy.copy_(whole_[entry.parameter]);
    }
    const std::int64_t all = buckets_.numel(), ready = filled_ < entries_.size() ? entries_[filled_].first : all;
    while (started_ < all) {
      const std::int64_t end = std::min(started_ + bucket_values_, all);
      if (end > ready) break;
      ticket_ =
          replicas_->start_sum(values_of(buckets_.slice(0, started_, end)), std::make_shared<at::Tensor>(buckets_));
      started_ = end;
    }
  }

  void finish_sum() override {
    if (replicas_ == nullptr) return;
    leave(0, /*last=*/true);
    replicas_->wait(ticket_);
    for (const Entry& entry : entries_) {
      if (entry.copy.defined()) whole_[entry.parameter].copy_(entry.copy);
    }
    filled_ = 0;
    started_ = 0;
  }

 private:
  struct Entry {
    std::size_t parameter;
    /// This is the first stage that uses the parameter, and so the last that the backward pass leaves.
    std::size_t stage = 0;
    std::int64_t first = 0;
    /// This is the gradient's place in the buckets, unless the gradient is a view of that.
    at::Tensor copy;
  };

  /// Returns the values in all buckets.
  std::int64_t lay_out(const ModelSpec& spec) {
    std::vector<std::size_t> first_stages(spec.parameters.size());
    const auto stages = spec.stages();
    for (std::size_t stage = stages.size(); stage-- > 0;) {
      for (const int parameter : stages[stage]) first_stages[parameter] = stage;
    }
    for (std::size_t i = 0; i < spec.parameters.size(); ++i) {
      if (!spec.parameters[i].frozen) entries_.push_back({i, first_stages[i]});
    }
    std::ranges::stable_sort(entries_, std::greater(), &Entry::stage);
    std::int64_t values = 0;
    for (Entry& entry : entries_) {
      const ParameterSpec& parameter = spec.parameters[entry.parameter];
      entry.first = values;
      // The size is rounded up, so that each gradient starts on a cache line, as a tensor of its own would.
      values += (parameter.rows() * parameter.columns() + 15) / 16 * 16;
    }
    return values;
  }

  Collectives* replicas_;
  std::int64_t bucket_values_;
  std::vector<Entry> entries_;
  at::Tensor buckets_;
  /// These count the entries that are in their buckets, and the values whose sum has started.
  std::size_t filled_ = 0;
  std::int64_t started_ = 0;
  Collectives::Ticket ticket_ = 0;
};

}  // namespace

std::unique_ptr<Gradients> bucketed_gradients(const ModelSpec& spec, const RunConfig::Trainer& settings,
                                              Collectives* replicas, at::Device device) {
  return std::make_unique<BucketedGradients>(spec, settings, replicas, device);
}

}  // namespace troupe
