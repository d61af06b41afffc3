#include <troupe/engine/weights/sink.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

Weights& holder_of(const std::vector<Weights*>& targets, const std::string& tensor) {
  for (Weights* weights : targets) {
    if (weights->has(tensor)) return *weights;
  }
  throw Error("the model has no tensor {}", tensor);
}

}  // namespace

std::shared_ptr<Sink> sink_for(const std::vector<Weights*>& targets, const std::shared_ptr<void>& owner) {
  auto sink = std::make_shared<Sink>();
  sink->store = [targets, owner](const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) {
    holder_of(targets, tensor.name).store(tensor, offset, bytes);
  };
  sink->read = [targets, owner](const TensorInfo& tensor, std::size_t offset, std::span<std::byte> out) {
    holder_of(targets, tensor.name).read(tensor, offset, out);
  };
  return sink;
}

TensorSources owned_by(const std::shared_ptr<void>& owner, TensorSources tensors) {
  for (TensorSource& tensor : tensors) {
    tensor.read = [read = tensor.read, owner](std::size_t offset, std::span<std::byte> out) { read(offset, out); };
  }
  return tensors;
}

}  // namespace troupe
