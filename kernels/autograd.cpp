#include <algorithm>

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <troupe/kernels/autograd.hpp>

namespace troupe {
namespace {

namespace autograd = torch::autograd;

class ManualNode final : public autograd::Node {
 public:
  explicit ManualNode(ManualGradient::Backward backward) : backward_(std::move(backward)) {}

 private:
  Tensors apply(Tensors&& gradients) override {
    TORCH_CHECK(backward_ && gradients.front().defined(), "an op's backward pass runs once, and needs a gradient");
    return std::exchange(backward_, nullptr)(gradients.front());
  }

  ManualGradient::Backward backward_;
};

at::Tensor with_history(const at::Tensor& value, const Tensors& inputs, ManualGradient::Backward backward) {
  const auto node = std::make_shared<ManualNode>(std::move(backward));
  node->set_next_edges(autograd::collect_next_edges(inputs));
  // The node may have captured `value`, which therefore must not own the node.
  at::Tensor result = value.detach();
  autograd::set_history(result, node);
  return result;
}

Tensors if_needed(Tensors inputs) {
  if (c10::GradMode::is_enabled() && std::ranges::any_of(inputs, &at::Tensor::requires_grad)) return inputs;
  return {};
}

}  // namespace

ManualGradient::ManualGradient(Tensors inputs) : inputs_(if_needed(std::move(inputs))) {}

at::Tensor ManualGradient::result(const at::Tensor& value, Backward backward) const {
  return inputs_.empty() ? value : with_history(value, inputs_, std::move(backward));
}

at::Tensor on_gradient(const at::Tensor& value, std::function<void(const at::Tensor&)> take) {
  if (!c10::GradMode::is_enabled()) return value;
  return with_history(value, {}, [take = std::move(take)](const at::Tensor& gradient) {
    take(gradient);
    return Tensors();
  });
}

at::Tensor BackwardGraph::record(const TensorFunction& function, Tensors inputs) {
  const c10::AutoGradMode recording(true);
  gradients_ = std::make_shared<Tensors>(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = on_gradient(inputs[i], [all = gradients_, i](const at::Tensor& gradient) { (*all)[i] = gradient; });
  }
  const at::Tensor result = function(inputs);
  TORCH_CHECK(result.grad_fn() && result.output_nr() == 0, "a graph needs the first result of a differentiable op");
  root_ = result.grad_fn();
  return result.detach();
}

Tensors BackwardGraph::backward(const at::Tensor& gradient) {
  const BackwardGraph ended = std::exchange(*this, {});
  autograd::Engine::get_default_engine().execute({{ended.root_, 0}}, {gradient}, /*keep_graph=*/false,
                                                 /*create_graph=*/false, /*accumulate_grad=*/true, {});
  return std::move(*ended.gradients_);
}

Recomputable::Source Recomputable::saved() const {
  return again ? again : [kept = value] { return kept; };
}

Recomputable checkpointed(TensorFunction function, const std::vector<Recomputable>& inputs) {
  struct Checkpoint {
    at::Tensor run_again() {
      Tensors values;
      for (const auto& source : sources) values.push_back(source());
      return graph.record(function, std::move(values));
    }

    TensorFunction function;
    std::vector<Recomputable::Source> sources;
    BackwardGraph graph;
  };
  const auto checkpoint = std::make_shared<Checkpoint>(std::move(function));
  Tensors values;
  for (const Recomputable& input : inputs) {
    values.push_back(input.value);
    checkpoint->sources.push_back(input.saved());
  }
  const ManualGradient op(values);
  const auto backward = [checkpoint](const at::Tensor& gradient) {
    if (!checkpoint->graph.is_recorded()) checkpoint->run_again();
    return checkpoint->graph.backward(gradient);
  };
  return {op.result(checkpoint->function(values), backward), [checkpoint] { return checkpoint->run_again(); }};
}

}  // namespace troupe
