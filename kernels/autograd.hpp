#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

/// This is all that Troupe adds to LibTorch's autograd. Only autograd.cpp includes the engine's headers, which are slow
/// to compile.
namespace troupe {

using Tensors = std::vector<at::Tensor>;
using TensorFunction = std::function<at::Tensor(const Tensors& inputs)>;

/// Gives an op a backward pass that is written by hand. Autograd is off while this object lives.
class ManualGradient {
 public:
  /// It takes the gradient of the result, and returns that of each input. What it has captured is freed after the call.
  using Backward = std::function<Tensors(const at::Tensor& gradient)>;

  explicit ManualGradient(Tensors inputs);
  at::Tensor result(const at::Tensor& value, Backward backward) const;

 private:
  /// It is empty if no input needs a gradient.
  Tensors inputs_;
  c10::NoGradGuard off_;
};

/// Returns `value` as a leaf, whose gradient a backward pass hands to `take`. With autograd off it does nothing.
at::Tensor on_gradient(const at::Tensor& value, std::function<void(const at::Tensor&)> take);

/// Autograd's graph of one function, cut off from whatever made its inputs.
class BackwardGraph {
 public:
  /// Returns function(inputs), without a history.
  at::Tensor record(const TensorFunction& function, Tensors inputs);
  bool is_recorded() const { return root_ != nullptr; }
  /// Returns the gradient of each input, and frees the graph.
  Tensors backward(const at::Tensor& gradient);

 private:
  std::shared_ptr<torch::autograd::Node> root_;
  std::shared_ptr<Tensors> gradients_;
};

/// A tensor that a backward pass may compute again, so that nothing has to keep it until then.
struct Recomputable {
  using Source = std::function<at::Tensor()>;

  Recomputable(at::Tensor tensor, Source source = {}) : value(std::move(tensor)), again(std::move(source)) {}

  /// Returns what an op captures for its backward pass, in place of `value`.
  Source saved() const;

  at::Tensor value;
  /// It is empty if the tensor has to be kept.
  Source again;
};

/// Returns function(inputs), and keeps only the inputs. The backward pass runs the function once more, as soon as it
/// needs either the result or the function's own graph.
Recomputable checkpointed(TensorFunction function, const std::vector<Recomputable>& inputs);

}  // namespace troupe
