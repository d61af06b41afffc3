#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/delta_rule/delta_rule.hpp>
#include <troupe/kernels/gpu/support.hpp>

namespace troupe::gpu {
namespace {

at::Tensor upload_runs(std::span<const StateRun> runs, at::Device device) {
  static_assert(sizeof(StateRun) == 4 * sizeof(std::int32_t));
  return upload(runs, at::kInt, device).view({-1, 4});
}

at::Tensor convolve(const DeltaInput& input, const DeltaStates& states, const at::Tensor& runs, DeltaShape shape) {
  const auto qkv = input.qkv.contiguous();
  auto mixed = at::empty(qkv.sizes(), states.recent.options());
  const Launch launch(qkv);
  launch(simt::Convolve{.qkv = launch.values(qkv),
                        .filter = launch.values(input.filter),
                        .recent = launch.floats(states.recent),
                        .mixed = launch.floats(mixed),
                        .runs = launch.address<const StateRun>(runs),
                        .count = runs.size(0),
                        .channels = shape.qkv_width(),
                        .taps = shape.taps});
  return mixed;
}

/// The rows that are in none of the runs get zeros.
at::Tensor step(const at::Tensor& mixed, const DeltaInput& input, const DeltaStates& states, const at::Tensor& runs,
                DeltaShape shape) {
  const auto log_decay = input.log_decay.contiguous(), beta = input.beta.contiguous();
  auto output = at::zeros({mixed.size(0), shape.value_width()}, input.qkv.options());
  const Launch launch(mixed);
  launch(simt::DeltaSteps{.mixed = launch.floats(mixed),
                          .log_decay = launch.floats(log_decay),
                          .beta = launch.floats(beta),
                          .matrices = launch.floats(states.matrices),
                          .output = launch.values(output),
                          .runs = launch.address<const StateRun>(runs),
                          .count = runs.size(0),
                          .key_heads = shape.key_heads,
                          .value_heads = shape.value_heads,
                          .key_dim = shape.key_dim,
                          .value_dim = shape.value_dim});
  return output;
}

/// The runs of a batch that take the chunked form.
struct Prefill {
  Prefill(const PagedBatch& batch, DeltaShape shape, at::Device device) {
    std::vector<StateRun> others = batch.runs;
    std::vector<Segment> segments;
    std::vector<std::int64_t> own_rows, sources, targets;
    for (StateRun& run : others) {
      if (!takes_chunks(batch, run)) continue;
      segments.push_back({no_parent, std::ssize(own_rows), run.rows});
      for (std::int32_t i = 0; i < run.rows; ++i) own_rows.push_back(run.first_row + i);
      sources.push_back(run.from);
      targets.push_back(std::exchange(run, {}).to);
    }
    rule = std::make_unique<plain::ChunkedRule>(segments, shape, device);
    rows = upload<std::int64_t>(own_rows, at::kLong, device);
    from = upload<std::int64_t>(sources, at::kLong, device);
    to = upload<std::int64_t>(targets, at::kLong, device);
    other_runs = upload_runs(others, device);
  }

  /// Writes these runs' rows of `output`.
  void run(const at::Tensor& mixed, const DeltaInput& input, const DeltaStates& states, at::Tensor& output) const {
    const auto own = [&](const at::Tensor& x) { return x.index_select(0, rows); };
    at::Tensor matrices =
        states.matrices.index_select(0, from.clamp_min(0)).masked_fill_(from.eq(no_state).view({-1, 1, 1, 1}), 0);
    const auto result = (*rule)(own(mixed), own(input.log_decay), own(input.beta), &matrices);
    output.index_copy_(0, rows, result.to(output.scalar_type()));
    states.matrices.index_copy_(0, to, matrices);
  }

  std::unique_ptr<plain::ChunkedRule> rule;
  at::Tensor rows, from, to;
  /// These are the batch's runs, with padding in place of those that take the chunked form.
  at::Tensor other_runs;
};

}  // namespace

at::Tensor delta_steps(const DeltaInput& input, const DeltaStates& states, const at::Tensor& runs, DeltaShape shape) {
  return step(convolve(input, states, runs, shape), input, states, runs, shape);
}

CachedDeltaRule plan_cached_delta_rule(const PagedBatch& batch, DeltaShape shape, at::Device device) {
  const at::Tensor runs = upload_runs(batch.runs, device);
  const bool has_chunks =
      std::ranges::any_of(batch.runs, [&](const StateRun& run) { return takes_chunks(batch, run); });
  const auto prefill = has_chunks ? std::make_shared<Prefill>(batch, shape, device) : nullptr;
  return [=](const DeltaInput& input, const DeltaStates& states) {
    if (!prefill) return delta_steps(input, states, runs, shape);
    const at::Tensor mixed = convolve(input, states, runs, shape);
    at::Tensor output = step(mixed, input, states, prefill->other_runs, shape);
    prefill->run(mixed, input, states, output);
    return output;
  };
}

}  // namespace troupe::gpu
