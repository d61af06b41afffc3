#include <algorithm>
#include <vector>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/attention/cpu/loops.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

/// A root, or some consecutive segments that have the same parent. Threads take a run and a KV head at a time.
struct Run {
  std::size_t first_row = 0, rows = 0;
  /// Its ancestors have this many tokens.
  std::size_t position = 0;
  std::vector<cpu::Ancestor> ancestors;
};

/// It depends on the forest alone, so the order of all sums is the same for any number of threads.
struct Runs {
  Runs(std::span<const Segment> segments, HeadShape heads, std::int64_t window_tokens)
      : shape(heads), window(window_tokens), sum_rows(segments.back().end_row()) {
    for (const Segment& segment : segments) {
      for (std::int32_t i = 0; i < segment.rows; ++i) positions.push_back(i);
    }
    for (std::size_t first = 0, end = 0; first < segments.size(); first = end) {
      const int parent = segments[first].parent;
      for (end = first + 1; end < segments.size() && parent != no_parent && segments[end].parent == parent;) ++end;
      add_siblings(segments, segments.subspan(first, end - first));
    }
    // The longest come first, so that the threads end together.
    std::ranges::stable_sort(list, std::greater(),
                             [](const Run& run) { return run.rows * (run.rows + 2 * run.position); });
  }

  HeadShape shape;
  std::size_t window;
  /// The keys' gradient has this many rows: those of the forest, and behind them each run's own for its ancestors.
  std::size_t sum_rows;
  std::vector<Run> list;
  std::vector<std::int32_t> positions;

 private:
  void add_siblings(std::span<const Segment> all, std::span<const Segment> siblings) {
    // More runs would keep more threads busy, but each has its own sums for its ancestors.
    constexpr std::int64_t tasks_per_parent = 12, min_rows = 64;
    std::int64_t first = siblings.front().first_row;
    const std::int64_t enough =
        std::max(min_rows, divide_up(siblings.back().end_row() - first, divide_up(tasks_per_parent, shape.kv_heads)));
    for (const Segment& last : siblings) {
      if (last.end_row() - first < enough && &last != &siblings.back()) continue;
      Run& run = list.emplace_back(first, last.end_row() - first, last.position);
      std::size_t distance = 0;
      for (int i = last.parent; i != no_parent && distance < window; i = all[i].parent) {
        run.ancestors.emplace(run.ancestors.begin(), all[i].first_row, all[i].rows, distance, sum_rows);
        distance += all[i].rows;
        sum_rows += all[i].rows;
      }
      first = last.end_row();
    }
  }
};

/// Returns the keys, then the values, as a view [2 * kv_heads, rows, head_dim].
at::Tensor keys_and_values(const at::Tensor& qkv, HeadShape shape) {
  return qkv.view({qkv.size(0), -1, shape.head_dim}).slice(1, shape.heads).transpose(0, 1);
}

/// The tensors of one layer's attention, in float32.
struct Operands {
  Operands(const Runs& all, const at::Tensor& input, const at::Tensor& result, at::Tensor sums)
      : runs(all),
        qkv(widened(input).contiguous()),
        kv(keys_and_values(qkv, all.shape).contiguous()),
        output(widened(result)),
        log_sums(std::move(sums)) {}

  /// Returns where the queries of a KV head start in a row.
  std::size_t column(std::size_t head) const { return head * group() * runs.shape.head_dim; }
  std::size_t group() const { return runs.shape.heads / runs.shape.kv_heads; }

  cpu::ForestQueries queries(const Run& run, std::size_t head) const {
    const auto* keys = kv.const_data_ptr<float>() + head * kv.size(1) * kv.size(2);
    return {.queries = qkv.const_data_ptr<float>() + column(head),
            .keys = keys,
            .values = keys + kv.numel() / 2,
            .output = output.data_ptr<float>() + column(head),
            .log_sums = log_sums.data_ptr<float>() + head * qkv.size(0) * group(),
            .positions = runs.positions,
            .query_stride = static_cast<std::size_t>(qkv.size(1)),
            .output_stride = static_cast<std::size_t>(output.size(1)),
            .heads = group(),
            .head_dim = static_cast<std::size_t>(runs.shape.head_dim),
            .window = runs.window,
            .first_row = run.first_row,
            .rows = run.rows,
            .ancestors = run.ancestors};
  }

  const Runs& runs;
  at::Tensor qkv, kv, output, log_sums;
};

/// Calls body(run, KV head).
template <class Body>
void each_task(const std::vector<Run>& runs, std::size_t kv_heads, const Body& body) {
  for_each_index(runs.size() * kv_heads, [&](std::size_t task) { body(runs[task / kv_heads], task % kv_heads); }, 1);
}

at::Tensor attend_backward(const Operands& operands, const at::Tensor& gradient) {
  const Runs& runs = operands.runs;
  const HeadShape shape = runs.shape;
  const auto doutput = widened(gradient).contiguous();
  auto dqkv = at::empty_like(operands.qkv);
  const auto sums =
      at::zeros({2 * shape.kv_heads, static_cast<std::int64_t>(runs.sum_rows), shape.head_dim}, at::kFloat);
  each_task(runs.list, shape.kv_heads, [&](const Run& run, std::size_t head) {
    float* keys = sums.data_ptr<float>() + head * runs.sum_rows * shape.head_dim;
    cpu::forest_attention_backward(operands.queries(run, head),
                                   {.output = doutput.const_data_ptr<float>() + operands.column(head),
                                    .queries = dqkv.data_ptr<float>() + operands.column(head),
                                    .keys = keys,
                                    .values = keys + sums.numel() / 2});
  });
  for (const Run& run : runs.list) {
    for (const cpu::Ancestor& ancestor : run.ancestors) {
      const auto rows_from = [&](std::size_t first) {
        return sums.narrow(1, static_cast<std::int64_t>(first), static_cast<std::int64_t>(ancestor.rows));
      };
      rows_from(ancestor.first_row).add_(rows_from(ancestor.first_sum));
    }
  }
  keys_and_values(dqkv, shape).copy_(sums.slice(1, 0, dqkv.size(0)));
  return dqkv;
}

at::Tensor attend(const std::shared_ptr<const Runs>& runs, const Recomputable& input) {
  const at::Tensor& qkv = input.value;
  const HeadShape shape = runs->shape;
  TORCH_CHECK(qkv.dim() == 2 && qkv.size(0) == std::ssize(runs->positions) && qkv.size(1) == shape.qkv_width(),
              "forest_attention needs [", runs->positions.size(), ", ", shape.qkv_width(), "], got ", qkv.sizes());
  const ManualGradient op({qkv});
  const Operands operands(*runs, qkv, at::empty({qkv.size(0), shape.heads * shape.head_dim}, at::kFloat),
                          at::empty({qkv.size(0) * shape.heads}, at::kFloat));
  // Nothing is summed over queries yet, so a run can be cut anywhere.
  constexpr std::size_t piece_rows = 256;
  std::vector<Run> pieces;
  for (const Run& run : runs->list) {
    for (std::size_t done = 0; done < run.rows; done += piece_rows) {
      pieces.push_back({run.first_row + done, std::min(piece_rows, run.rows - done), run.position, run.ancestors});
    }
  }
  each_task(pieces, shape.kv_heads,
            [&](const Run& run, std::size_t head) { cpu::forest_attention(operands.queries(run, head)); });
  const auto output = operands.output.to(qkv.scalar_type());
  return op.result(output, [runs, saved = input.saved(), output, log_sums = operands.log_sums](const at::Tensor& dy) {
    return Tensors{attend_backward({*runs, saved(), output, log_sums}, dy)};
  });
}

Implementation choose_for(HeadShape shape, const at::TensorOptions& options) {
  const bool flash = options.dtype() == at::kBFloat16 && shape.head_dim % 8 == 0 && shape.head_dim <= gpu::max_head_dim;
  return choose(gpu::Op::flash_attention, options, {.gpu = flash});
}

/// cuDNN has a kernel for each head size, and gets those that are checked at start-up.
bool has_cudnn(HeadShape shape, at::Device device) {
  return (shape.head_dim == 64 || shape.head_dim == 128) && gpu::runs(gpu::Op::cudnn_attention, device);
}

}  // namespace

bool has_flash_attention(HeadShape shape, const at::TensorOptions& options) {
  return choose_for(shape, options) == Implementation::gpu;
}

ForestAttention plan_forest_attention(std::span<const Segment> segments, HeadShape shape,
                                      const at::TensorOptions& options, std::int64_t window) {
  switch (choose_for(shape, options)) {
    case Implementation::gpu:
      return gpu::plan_forest_attention(segments, shape, options.device(), window, has_cudnn(shape, options.device()));
    case Implementation::cpu:
      return std::bind_front(attend, std::make_shared<const Runs>(segments, shape, window));
    default:
      return [=](const Recomputable& qkv) { return plain::forest_attention(qkv.value, segments, shape, window); };
  }
}

}  // namespace troupe
