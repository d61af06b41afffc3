#include <troupe/engine/weights/sink.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

/// The weights that hold `tensor`, and its name in them.
std::pair<Weights*, std::string> find(const std::vector<WeightTarget>& targets, const std::string& tensor) {
  for (const auto& [prefix, weights] : targets) {
    if (!tensor.starts_with(prefix)) continue;
    if (std::string name = tensor.substr(prefix.size()); weights->has(name)) return {weights, std::move(name)};
  }
  throw Error("the model has no tensor {}", tensor);
}

}  // namespace

std::shared_ptr<Sink> sink_for(const std::vector<WeightTarget>& targets, const std::shared_ptr<void>& owner) {
  auto sink = std::make_shared<Sink>();
  sink->store = [targets, owner](const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) {
    const auto [weights, name] = find(targets, tensor.name);
    weights->store(name, tensor.dtype, offset, bytes);
  };
  sink->read = [targets, owner](const TensorInfo& tensor, std::size_t offset, std::span<std::byte> out) {
    const auto [weights, name] = find(targets, tensor.name);
    weights->read(name, tensor.dtype, offset, out);
  };
  return sink;
}

TensorSources sources_of(const std::vector<WeightTarget>& targets, const std::shared_ptr<void>& owner) {
  TensorSources all;
  for (const auto& [prefix, weights] : targets) {
    for (TensorSource& tensor : weights->sources("F32", prefix)) {
      tensor.read = [read = tensor.read, owner](std::size_t offset, std::span<std::byte> out) { read(offset, out); };
      all.push_back(std::move(tensor));
    }
  }
  return all;
}

}  // namespace troupe
