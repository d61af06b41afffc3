#include <ATen/ops/zeros.h>

#include <troupe/engine/train/gradients.hpp>

namespace troupe {
namespace {

class ShardedGradients final : public Gradients {
 public:
  ShardedGradients(const ModelSpec& spec, Cut rows, Collectives& replicas, at::Device device)
      : parameters_(spec.parameters),
        stages_(spec.stages()),
        rows_(rows),
        replicas_(replicas),
        floats_(at::dtype(at::kFloat).device(device)) {
    whole_.resize(parameters_.size());
    for (const ParameterSpec& parameter : parameters_) {
      std::vector<std::int64_t> shape = parameter.shape;
      shape[0] = rows.length(shape[0]);
      own_.push_back(parameter.frozen ? at::Tensor() : at::zeros(shape, floats_));
    }
  }

  void enter(std::size_t stage) override {
    // The embedding's gradient may be as large as the output layer's, and has no work to hide a sum behind.
    if (stage == 0) finish_sum();
    for (const int i : stages_[stage]) {
      if (parameters_[i].frozen) continue;
      const at::Tensor& padded =
          computing_.emplace_back(i, at::zeros(padded_shape(parameters_[i], rows_), floats_)).second;
      whole_[i] = padded.narrow(0, 0, parameters_[i].rows());
    }
  }

  void leave(std::size_t /*stage*/, bool /*last*/) override {
    finish_sum();
    summing_ = std::exchange(computing_, {});
    replicas_.start_together([&] {
      for (const auto& [i, padded] : summing_) {
        whole_[i].reset();
        ticket_ =
            std::max(ticket_, replicas_.start_scattered_sum(values_of(padded), std::make_shared<at::Tensor>(padded)));
      }
    });
  }

  void finish_sum() override {
    replicas_.wait(ticket_);
    for (const auto& [i, padded] : std::exchange(summing_, {})) {
      own_[i].add_(padded.narrow(0, rows_.first(parameters_[i].rows()), own_[i].size(0)));
    }
  }

 private:
  std::vector<ParameterSpec> parameters_;
  std::vector<std::vector<int>> stages_;
  Cut rows_;
  Collectives& replicas_;
  at::TensorOptions floats_;
  /// These are the whole gradients of two stages, each padded to as many rows for every replica.
  std::vector<std::pair<int, at::Tensor>> computing_, summing_;
  Collectives::Ticket ticket_ = 0;
};

}  // namespace

std::unique_ptr<Gradients> sharded_gradients(const ModelSpec& spec, Cut rows, Collectives& replicas,
                                             at::Device device) {
  return std::make_unique<ShardedGradients>(spec, rows, replicas, device);
}

}  // namespace troupe
