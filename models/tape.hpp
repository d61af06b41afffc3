#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace troupe {

/// Autograd's record of one op, so that a pass can keep, drop and repeat each op by itself. It holds the op's inputs
/// and what the op saves, but not its output.
class Tape {
 public:
  using Op = std::function<at::Tensor(const std::vector<at::Tensor>& inputs)>;

  /// Returns op(inputs), and with `record` notes how.
  at::Tensor run(bool record, std::vector<at::Tensor> inputs, const Op& op);
  /// The gradient of each input. This ends the record.
  std::vector<at::Tensor> backward(const at::Tensor& doutput);

  /// Frees the values of the first input, which must be the only tensor in its storage.
  void drop_input();
  /// Takes the storage of the same values, computed again.
  void restore_input(const at::Tensor& values);

 private:
  std::vector<at::Tensor> inputs_;
  std::shared_ptr<torch::autograd::Node> root_;
};

}  // namespace troupe
