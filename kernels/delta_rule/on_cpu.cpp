#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <troupe/kernels/delta_rule/cpu/loops.hpp>
#include <troupe/kernels/delta_rule/on_cpu.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe::cpu {
namespace {

/// Returns the start of an entry along the first axis, or null for an index below 0.
float* entry(const at::Tensor& x, std::int64_t index) {
  return index < 0 ? nullptr : x.data_ptr<float>() + index * x.stride(0);
}

/// One layer's input in float32, and room for the convolution's output.
struct Operands {
  Operands(const DeltaInput& input, DeltaShape heads)
      : shape(heads),
        qkv(widened(input.qkv)),
        filter(widened(input.filter).t().contiguous()),
        log_decay(input.log_decay.contiguous()),
        beta(input.beta.contiguous()),
        mixed(at::empty(qkv.sizes(), at::kFloat)) {
    TORCH_CHECK(qkv.stride(1) == 1 && qkv.size(1) == shape.qkv_width() && shape.taps <= DeltaShape::max_taps,
                "delta_rule needs rows of ", shape.qkv_width(), ", got ", qkv.sizes(), " with strides ", qkv.strides());
  }

  /// Returns the convolution of all channels, still without its inputs.
  Taps taps() const {
    const auto channels = static_cast<std::size_t>(shape.qkv_width());
    return {.filter = filter.const_data_ptr<float>(),
            .filter_stride = channels,
            .count = static_cast<std::size_t>(shape.taps),
            .channels = channels};
  }

  /// Returns where a value head's rows start in `all`, which has the layout of `mixed`.
  HeadRows rows_in(const at::Tensor& all, std::int64_t row, std::int64_t head) const {
    float* queries = entry(all, row) + head / (shape.value_heads / shape.key_heads) * shape.key_dim;
    return {queries, queries + shape.key_width(), entry(all, row) + 2 * shape.key_width() + head * shape.value_dim};
  }

  /// Returns null for a slot below 0.
  float* matrix_in(const at::Tensor& matrices, std::int64_t slot, std::int64_t head) const {
    return slot < 0 ? nullptr : entry(matrices, slot) + head * shape.key_dim * shape.value_dim;
  }

  DeltaHead head_of(const StateRun& run, std::int64_t head, const at::Tensor& matrices,
                    const at::Tensor& output) const {
    return {.input = rows_in(mixed, run.first_row, head),
            .log_decay = entry(log_decay, run.first_row) + head,
            .beta = entry(beta, run.first_row) + head,
            .from = matrix_in(matrices, run.from, head),
            .to = matrix_in(matrices, run.to, head),
            .output = entry(output, run.first_row) + head * shape.value_dim,
            .rows = static_cast<std::size_t>(run.rows),
            .shape = shape};
  }

  DeltaShape shape;
  at::Tensor qkv, filter, log_decay, beta, mixed;
};

class ForestPlan : public std::enable_shared_from_this<ForestPlan> {
 public:
  ForestPlan(std::span<const Segment> segments, DeltaShape shape) : shape_(shape), previous_(previous_rows(segments)) {
    // It gives each chunk its tree, and its place in that.
    std::vector<std::pair<std::size_t, std::size_t>> places;
    for (const auto& [first_row, rows, parent] : chunks_of(segments)) {
      StateRun run{static_cast<std::int32_t>(first_row), static_cast<std::int32_t>(rows), no_state, no_state};
      if (parent == no_parent) {
        trees_.emplace_back();
      } else {
        // Only the matrices that another chunk starts from are kept.
        std::int32_t& slot = trees_[places[parent].first][places[parent].second].to;
        if (slot == no_state) slot = slots_++;
        run.from = slot;
      }
      const std::size_t tree = parent == no_parent ? trees_.size() - 1 : places[parent].first;
      places.emplace_back(tree, trees_[tree].size());
      trees_[tree].push_back(run);
    }
  }

  at::Tensor forward(const DeltaInput& input) const {
    TORCH_CHECK(input.qkv.size(0) == std::ssize(previous_), "delta_rule needs ", previous_.size(), " rows, got ",
                input.qkv.sizes());
    const ManualGradient op({input.qkv, input.filter, input.log_decay, input.beta});
    const Operands operands = convolved(input);
    const auto matrices = at::empty({slots_, shape_.matrix_values()}, at::kFloat);
    const auto output = at::empty({input.qkv.size(0), shape_.value_width()}, at::kFloat);
    each_head([&](const std::vector<StateRun>& chunks, std::int64_t head) {
      for (const StateRun& chunk : chunks) delta_chunk(operands.head_of(chunk, head, matrices, output));
    });
    return op.result(output.to(input.qkv.scalar_type()),
                     std::bind_front(&ForestPlan::backward, shared_from_this(), input, matrices));
  }

 private:
  /// Calls body(a tree's chunks, value head). The heads that share a key head stay on one thread, since they add to the
  /// same gradients.
  template <class Body>
  void each_head(const Body& body) const {
    const std::int64_t group = shape_.value_heads / shape_.key_heads;
    const auto task = [&](std::size_t index) {
      const auto first = static_cast<std::int64_t>(index) % shape_.key_heads * group;
      for (std::int64_t head = first; head < first + group; ++head) body(trees_[index / shape_.key_heads], head);
    };
    for_each_index(trees_.size() * shape_.key_heads, task, 1);
  }

  /// Returns the rows of `x` that the taps see at `row`, from this channel on.
  TapRows seen_at(const at::Tensor& x, std::int64_t row, std::int64_t channel = 0) const {
    TapRows rows{};
    for (std::int64_t tap = shape_.taps - 1; tap >= 0 && row >= 0; --tap, row = previous_[row])
      rows[tap] = entry(x, row) + channel;
    return rows;
  }

  Operands convolved(const DeltaInput& input) const {
    Operands operands(input, shape_);
    parallel_rows(std::ssize(previous_), shape_.qkv_width(), [&](std::int64_t row) {
      convolve(operands.taps(), seen_at(operands.qkv, row), entry(operands.mixed, row));
    });
    return operands;
  }

  Tensors backward(const DeltaInput& input, const at::Tensor& matrices, const at::Tensor& gradient) const {
    const Operands operands = convolved(input);
    const auto doutput = widened(gradient).contiguous(), dmixed = at::zeros_like(operands.mixed);
    const auto dmatrices = at::zeros_like(matrices);
    const auto dlog_decay = at::empty_like(operands.log_decay), dbeta = at::empty_like(operands.beta);
    each_head([&](const std::vector<StateRun>& chunks, std::int64_t head) {
      for (std::size_t i = chunks.size(); i-- > 0;) {
        const StateRun& chunk = chunks[i];
        delta_chunk_backward(operands.head_of(chunk, head, matrices, doutput),
                             {.input = operands.rows_in(dmixed, chunk.first_row, head),
                              .log_decay = entry(dlog_decay, chunk.first_row) + head,
                              .beta = entry(dbeta, chunk.first_row) + head,
                              .from = operands.matrix_in(dmatrices, chunk.from, head),
                              .to = operands.matrix_in(dmatrices, chunk.to, head)});
      }
    });

    // The threads divide the channels, since a row's gradient gets terms from any later rows.
    const auto dqkv = operands.mixed.zero_(), dfilter = at::zeros_like(operands.filter);
    constexpr std::int64_t block = 64;
    parallel_ranges(divide_up(shape_.qkv_width(), block), 1, [&](std::int64_t first, std::int64_t end) {
      const std::int64_t channel = first * block;
      Taps taps = operands.taps();
      taps.filter += channel;
      taps.channels = std::min(end * block, shape_.qkv_width()) - channel;
      for (std::int64_t row = 0; row < std::ssize(previous_); ++row) {
        convolve_backward(taps, seen_at(operands.qkv, row, channel), entry(dmixed, row) + channel,
                          seen_at(dqkv, row, channel), dfilter.data_ptr<float>() + channel);
      }
    });
    return {dqkv, dfilter.t(), dlog_decay, dbeta};
  }

  DeltaShape shape_;
  std::vector<std::int64_t> previous_;
  /// It lists the chunks of each tree, parents first.
  std::vector<std::vector<StateRun>> trees_;
  std::int32_t slots_ = 0;
};

/// Convolves the run's rows, and leaves its last inputs in its slot.
void convolve_run(const Operands& operands, const at::Tensor& recent, const StateRun& run) {
  const std::int64_t kept = operands.shape.taps - 1, channels = operands.shape.qkv_width();
  const auto input_at = [&](std::int64_t token) {
    if (token >= 0) return entry(operands.qkv, run.first_row + token);
    return run.from == no_state ? nullptr : entry(recent, run.from) + (kept + token) * channels;
  };
  for (std::int64_t token = 0; token < run.rows; ++token) {
    TapRows seen{};
    for (std::int64_t tap = 0; tap <= kept; ++tap) seen[tap] = input_at(token - kept + tap);
    convolve(operands.taps(), seen, entry(operands.mixed, run.first_row + token));
  }
  for (std::int64_t i = 0; i < kept; ++i) {
    float* to = entry(recent, run.to) + i * channels;
    if (const float* from = input_at(run.rows - kept + i)) {
      std::copy_n(from, channels, to);
    } else {
      std::fill_n(to, channels, 0.0F);
    }
  }
}

}  // namespace

ForestDeltaRule plan_delta_rule(std::span<const Segment> segments, DeltaShape shape) {
  return std::bind_front(&ForestPlan::forward, std::make_shared<ForestPlan>(segments, shape));
}

at::Tensor cached_delta_rule(const DeltaInput& input, const DeltaStates& states, const PagedBatch& batch,
                             DeltaShape shape) {
  const Operands operands(input, shape);
  for_each_index(batch.runs.size(), [&](std::size_t i) { convolve_run(operands, states.recent, batch.runs[i]); });
  const auto output = at::empty({input.qkv.size(0), shape.value_width()}, at::kFloat);
  for_each_index(batch.runs.size() * shape.value_heads, [&](std::size_t task) {
    StateRun run = batch.runs[task / shape.value_heads];
    const auto head = static_cast<std::int64_t>(task) % shape.value_heads;
    if (!takes_chunks(batch, run)) return delta_steps(operands.head_of(run, head, states.matrices, output));
    for (const std::int32_t end = run.first_row + run.rows; run.first_row < end; run.first_row += run.rows) {
      run.rows = std::min<std::int32_t>(DeltaShape::chunk_rows, end - run.first_row);
      delta_chunk(operands.head_of(run, head, states.matrices, output));
      run.from = run.to;
    }
  });
  return output.to(input.qkv.scalar_type());
}

}  // namespace troupe::cpu
