#include <cstring>

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <troupe/models/expert_adapters.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

/// Returns the tensor in the shape `to`. Its values are those of a permutation of the shape `from`.
TensorSource permuted(const TensorSource& tensor, const std::vector<std::int64_t>& from, at::IntArrayRef axes,
                      const std::vector<std::int64_t>& to) {
  const at::Tensor stored = at::empty(from, at::kFloat);
  cast({tensor}, "F32").front().read(0, {static_cast<std::byte*>(stored.data_ptr()), stored.nbytes()});
  return {{tensor.name, "F32", to, stored.nbytes()},
          [values = stored.permute(axes).contiguous()](std::size_t offset, std::span<std::byte> out) {
            std::memcpy(out.data(), static_cast<const std::byte*>(values.const_data_ptr()) + offset, out.size());
          }};
}

}  // namespace

std::string expert_adapter_name(const ModelSpec& spec, const WeightSpec& weight, char matrix) {
  // PEFT wraps the module once for each tensor, the one with the gates first.
  const bool is_inner = spec.parameters[weight.parameter].split_axis == 0;
  return fmt::format("base_model.model.{}{}.lora_{}.weight", weight.module, is_inner ? ".base_layer" : "", matrix);
}

TensorSource as_peft_has_it(const TensorSource& tensor) {
  const std::vector<std::int64_t>& shape = tensor.shape;
  return shape.size() == 3 ? permuted(tensor, shape, {1, 2, 0}, {shape[1], shape[2] * shape[0]}) : tensor;
}

TensorSource as_troupe_has_it(const TensorSource& tensor, const std::vector<std::int64_t>& shape) {
  const bool is_pefts = shape.size() == 3 && tensor.shape == std::vector{shape[1], shape[2] * shape[0]};
  return is_pefts && element_bytes(tensor.dtype) > 0
             ? permuted(tensor, {shape[1], shape[2], shape[0]}, {2, 0, 1}, shape)
             : tensor;
}

}  // namespace troupe
