#include <ATen/ops/empty.h>

#include <troupe/kernels/delta_rule/on_cpu.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {

std::vector<Chunk> chunks_of(std::span<const Segment> segments) {
  std::vector<Chunk> chunks;
  std::vector<int> last_chunks;
  for (const Segment& segment : segments) {
    int parent = segment.parent == no_parent ? no_parent : last_chunks[segment.parent];
    for (std::int64_t row = segment.first_row; row < segment.end_row(); row += DeltaShape::chunk_rows) {
      chunks.push_back({row, std::min(DeltaShape::chunk_rows, segment.end_row() - row), parent});
      parent = static_cast<int>(chunks.size()) - 1;
    }
    last_chunks.push_back(parent);
  }
  return chunks;
}

std::vector<std::int64_t> previous_rows(std::span<const Segment> segments) {
  std::vector<std::int64_t> previous;
  for (const Segment& segment : segments) {
    previous.push_back(segment.parent == no_parent ? -1 : segments[segment.parent].end_row() - 1);
    for (std::int64_t row = segment.first_row + 1; row < segment.end_row(); ++row) previous.push_back(row - 1);
  }
  return previous;
}

DeltaStates make_delta_states(std::int64_t slots, DeltaShape shape, at::Device device) {
  const auto floats = at::dtype(at::kFloat).device(device);
  return {at::empty({slots, shape.taps - 1, shape.qkv_width()}, floats),
          at::empty({slots, shape.value_heads, shape.key_dim, shape.value_dim}, floats)};
}

ForestDeltaRule plan_delta_rule(std::span<const Segment> segments, DeltaShape shape, const at::TensorOptions& options) {
  if (choose(gpu::Op::delta_rule, options) == Implementation::cpu) return cpu::plan_delta_rule(segments, shape);
  // The twin's graph keeps about ten times its input, so it is recorded for only one layer at a time.
  return [twin = plain::plan_delta_rule(segments, shape, options.device())](const DeltaInput& input) {
    const auto on_tensors = [twin](const Tensors& x) { return twin({x[0], x[1], x[2], x[3]}); };
    return checkpointed(on_tensors, {input.qkv, input.filter, input.log_decay, input.beta}).value;
  };
}

CachedDeltaRule plan_cached_delta_rule(const PagedBatch& batch, DeltaShape shape, const at::TensorOptions& options) {
  const Implementation chosen = choose(gpu::Op::delta_rule, options);
  if (chosen == Implementation::gpu) return gpu::plan_cached_delta_rule(batch, shape, options.device());
  return [=, &batch](const DeltaInput& input, const DeltaStates& states) {
    return chosen == Implementation::cpu ? cpu::cached_delta_rule(input, states, batch, shape)
                                         : plain::cached_delta_rule(input, states, batch.runs, shape);
  };
}

}  // namespace troupe
