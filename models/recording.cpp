#include <algorithm>

#include <ATen/ops/empty.h>

#include <troupe/kernels/matmul/cpu/loops.hpp>
#include <troupe/kernels/support.hpp>
#include <troupe/models/decoder.hpp>
#include <troupe/models/recording.hpp>

namespace troupe {
namespace {

/// Calls copy(row of `pass`, row of `stored`, bytes) for each row that has a place.
template <class Copy>
void each_placed(const at::Tensor& pass, const at::Tensor& stored, std::span<const std::int32_t> places,
                 const Copy& copy) {
  TORCH_CHECK(pass.is_contiguous() && pass.size(0) == std::ssize(places) && pass.size(1) == stored.size(1) &&
                  pass.dtype() == stored.dtype(),
              "a recording has ", places.size(), " rows of ", stored.size(1), ", and the pass ", pass.sizes());
  const std::size_t bytes = pass.size(1) * pass.element_size();
  auto *own = static_cast<std::byte*>(pass.data_ptr()), *all = static_cast<std::byte*>(stored.data_ptr());
  parallel_rows(pass.size(0), pass.size(1), [&](std::int64_t row) {
    if (places[row] != Recording::unknown) copy(own + row * bytes, all + places[row] * bytes, bytes);
  });
}

/// Says for each parameter whether only a pass's outputs are multiplied by it.
std::vector<bool> by_output(const ModelSpec& spec) {
  const std::vector<Block>& last = spec.layers.back().blocks;
  std::vector parameters{spec.output, last.front().output.weight};
  for (const Block& block : std::span(last).subspan(1))
    std::ranges::copy(block.parameters(), std::back_inserter(parameters));
  std::vector<bool> flags(spec.parameters.size());
  for (const int parameter : parameters) {
    if (parameter != no_parameter) flags[parameter] = true;
  }
  return flags;
}

}  // namespace

double RecordingSize::mib(const ModelSpec& spec) const {
  const std::vector<bool> is_by_output = by_output(spec);
  double values = 0;
  for (std::size_t i = 0; i < is_by_output.size(); ++i) {
    const ParameterSpec& matrix = spec.parameters[i];
    const bool multiplies =
        matrix.kind == ParameterSpec::Kind::projection || matrix.kind == ParameterSpec::Kind::router;
    if (!multiplies || matrix.experts > 0 || matrix.is_read_whole) continue;
    values += static_cast<double>(matrix.shape[matrix.input_major ? 1 : 0] * (is_by_output[i] ? outputs : rows));
  }
  return values * sizeof(float) / (1 << 20);
}

Recording::Recording(const ModelSpec& spec, RecordingSize size)
    : size_(size), is_by_output_(by_output(spec)), values_(spec.parameters.size()) {}

std::uint64_t Recording::key_of(std::int32_t parent, std::int64_t token) {
  return static_cast<std::uint64_t>(parent) << 32U | static_cast<std::uint64_t>(token);
}

std::int32_t Recording::node_after(std::int32_t parent, std::int64_t token) {
  const std::scoped_lock lock(mutex_);
  if (parent == unknown || used_.rows == size_.rows) return unknown;
  const auto [child, is_new] = children_.try_emplace(key_of(parent, token), static_cast<std::int32_t>(nodes_.size()));
  if (is_new) nodes_.emplace_back();
  return child->second;
}

Recording::Places Recording::reserve(std::span<const std::int32_t> nodes, std::span<const std::int64_t> outputs) {
  const std::scoped_lock lock(mutex_);
  const auto place_for = [&](std::int32_t node, std::int32_t Node::* place, std::int64_t RecordingSize::* count) {
    const bool is_wanted = node != unknown && nodes_[node].*place == unknown && used_.*count < size_.*count;
    return is_wanted ? static_cast<std::int32_t>((used_.*count)++) : unknown;
  };
  Places places;
  for (const std::int32_t node : nodes) places.rows.push_back(place_for(node, &Node::row, &RecordingSize::rows));
  for (const std::int64_t row : outputs)
    places.outputs.push_back(place_for(nodes[row], &Node::output, &RecordingSize::outputs));
  return places;
}

LinearHook Recording::recorder(const Places& places) {
  return [this, &places](int weight, std::int64_t /*first*/, const at::Tensor& x, const Projection& project) {
    at::Tensor y = project(x);
    const bool is_by_output = is_by_output_[weight];
    if (const std::scoped_lock lock(mutex_); !values_[weight].defined())
      values_[weight] = at::empty({is_by_output ? size_.outputs : size_.rows, y.size(1)}, y.options());
    each_placed(y, values_[weight], is_by_output ? places.outputs : places.rows,
                [](const std::byte* own, std::byte* stored, std::size_t bytes) { cpu::copy_away(own, bytes, stored); });
    return y;
  };
}

void Recording::commit(std::span<const std::int32_t> nodes, std::span<const std::int64_t> outputs,
                       const Places& places) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (places.rows[i] != unknown) nodes_[nodes[i]].row = places.rows[i];
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (places.outputs[i] != unknown) nodes_[nodes[outputs[i]]].output = places.outputs[i];
  }
}

Recording::Places Recording::find(const Forest& forest, std::span<const std::int64_t> outputs) const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::int32_t> nodes;
  for (const Segment& segment : forest.segments()) {
    std::int32_t node = segment.parent == no_parent ? root : nodes[forest.segments()[segment.parent].end_row() - 1];
    for (std::int64_t row = segment.first_row; row < segment.end_row(); ++row) {
      const auto child = node == unknown ? children_.end() : children_.find(key_of(node, forest.tokens()[row]));
      nodes.push_back(node = child == children_.end() ? unknown : child->second);
    }
  }
  const auto at_row = [&](std::int64_t row) { return nodes[row] == unknown ? Node() : nodes_[nodes[row]]; };
  Places places;
  for (std::int64_t row = 0; row < forest.rows(); ++row) places.rows.push_back(at_row(row).row);
  for (const std::int64_t row : outputs) places.outputs.push_back(at_row(row).output);
  return places;
}

LinearHook Recording::player(const Places& places) const {
  const std::scoped_lock lock(mutex_);
  return [this, values = values_, &places](int weight, std::int64_t first, const at::Tensor& x,
                                           const Projection& project) {
    const std::span own = std::span(is_by_output_[weight] ? places.outputs : places.rows).subspan(first, x.size(0));
    std::vector<std::int64_t> missing;
    for (std::int64_t row = 0; row < x.size(0); ++row) {
      if (own[row] == unknown) missing.push_back(row);
    }
    if (!values[weight].defined() || missing.size() == own.size()) return project(x);
    at::Tensor y = at::empty({x.size(0), values[weight].size(1)}, x.options());
    each_placed(y, values[weight], own,
                [](std::byte* to, const std::byte* stored, std::size_t bytes) { std::copy_n(stored, bytes, to); });
    if (missing.empty()) return y;
    const at::Tensor rows = indices_on(x.device(), missing);
    return y.index_copy_(0, rows, project(x.index_select(0, rows)));
  };
}

std::shared_ptr<Recording> Recordings::to_record(std::int64_t version, const ModelSpec& spec, RecordingSize size) {
  const std::scoped_lock lock(mutex_);
  if (version > version_) recording_ = std::make_shared<Recording>(spec, size);
  version_ = std::max(version_, version);
  return version == version_ ? recording_ : nullptr;
}

std::shared_ptr<const Recording> Recordings::to_replay(std::int64_t version) const {
  const std::scoped_lock lock(mutex_);
  return version == version_ ? recording_ : nullptr;
}

void Recordings::close(std::int64_t version) {
  const std::scoped_lock lock(mutex_);
  if (version < version_) return;
  version_ = version;
  recording_.reset();
}

}  // namespace troupe
