#include <algorithm>
#include <vector>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/autograd.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/gpu/ops.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

/// A prompt, or some whole completions of one. Threads take a run and a KV head at a time.
struct Run {
  std::size_t first_row = 0, rows = 0;
  /// Of completions only.
  std::size_t prompt_end = 0, prompt_rows = 0;
  /// Each run sums its terms of the prompt's gradient apart, in rows that lie behind those of the batch and end here.
  std::size_t sums_end = 0;
};

/// It depends on the batch alone, so the order of all sums is the same for any number of threads.
struct Runs : torch::CustomClassHolder {
  Runs(std::span<const PromptTree> trees, HeadShape heads, std::int64_t window_tokens, std::int64_t rows)
      : shape(heads), window(window_tokens), sum_rows(rows) {
    for (const PromptTree& tree : trees) add(tree);
    TORCH_CHECK(std::ssize(positions) == rows, "tree_attention needs trees of ", rows, " rows, got ", positions.size());
    // The longest first, so that the threads end together.
    std::ranges::stable_sort(list, std::greater(),
                             [](const Run& run) { return run.rows * (run.rows + 2 * run.prompt_rows); });
  }

  HeadShape shape;
  std::size_t window, sum_rows;
  std::vector<Run> list;
  /// Of each row, in its prompt or completion.
  std::vector<std::int32_t> positions;

 private:
  void add_sequence(std::int64_t length) {
    for (std::int32_t i = 0; i < length; ++i) positions.push_back(i);
  }

  void add(const PromptTree& tree) {
    const auto prompt_rows = static_cast<std::size_t>(tree.prompt_length);
    list.push_back({positions.size(), prompt_rows});
    add_sequence(tree.prompt_length);
    // More runs would keep more threads busy, but each has its own sums for the prompt.
    constexpr std::size_t tasks_per_tree = 12, min_rows = 64;
    std::size_t rows = 0;
    for (const std::int64_t length : tree.completion_lengths) rows += length;
    const std::size_t enough = std::max(min_rows, divide_up(rows, divide_up(tasks_per_tree, shape.kv_heads)));
    const std::size_t prompt_end = positions.size();
    std::size_t first = prompt_end;
    for (const std::int64_t length : tree.completion_lengths) {
      add_sequence(length);
      const std::size_t end = positions.size();
      if (end == first || (end - first < enough && end < prompt_end + rows)) continue;
      list.push_back({first, end - first, prompt_end, prompt_rows, sum_rows += prompt_rows});
      first = end;
    }
  }
};

/// The keys, then the values, as a view [2 * kv_heads, rows, head_dim].
at::Tensor keys_and_values(const at::Tensor& qkv, HeadShape shape) {
  return qkv.view({qkv.size(0), -1, shape.head_dim}).slice(1, shape.heads).transpose(0, 1);
}

/// The tensors of one layer's attention, in float32.
struct Operands {
  Operands(const Runs& all, const at::Tensor& input, const at::Tensor& result, at::Tensor sums)
      : runs(all),
        qkv(widened(input)),
        kv(keys_and_values(qkv, all.shape).contiguous()),
        output(widened(result)),
        log_sums(std::move(sums)) {}

  /// Where the queries of a KV head start in a row.
  std::size_t column(std::size_t head) const { return head * group() * runs.shape.head_dim; }
  std::size_t group() const { return runs.shape.heads / runs.shape.kv_heads; }

  cpu::TreeQueries queries(const Run& run, std::size_t head) const {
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
            .prompt_end = run.prompt_end,
            .prompt_rows = run.prompt_rows};
  }

  const Runs& runs;
  at::Tensor qkv, kv, output, log_sums;
};

/// Calls body(run, KV head).
template <class Body>
void each_task(const std::vector<Run>& runs, std::size_t kv_heads, const Body& body) {
  for_each_index(runs.size() * kv_heads, [&](std::size_t task) { body(runs[task / kv_heads], task % kv_heads); }, 1);
}

struct Attention : torch::autograd::Function<Attention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& qkv, const c10::intrusive_ptr<Runs>& runs) {
    const HeadShape shape = runs->shape;
    const Operands operands(*runs, qkv, at::empty({qkv.size(0), shape.heads * shape.head_dim}, at::kFloat),
                            at::empty({qkv.size(0) * shape.heads}, at::kFloat));
    // Nothing is summed over queries yet, so a run can be cut anywhere.
    constexpr std::size_t piece_rows = 256;
    std::vector<Run> pieces;
    for (const Run& run : runs->list) {
      for (std::size_t done = 0; done < run.rows; done += piece_rows) {
        pieces.push_back(
            {run.first_row + done, std::min(piece_rows, run.rows - done), run.prompt_end, run.prompt_rows});
      }
    }
    each_task(pieces, shape.kv_heads,
              [&](const Run& run, std::size_t head) { cpu::tree_attention(operands.queries(run, head)); });
    auto result = operands.output.to(qkv.scalar_type());
    context->save_for_backward({qkv, result, operands.log_sums});
    context->saved_data["runs"] = c10::IValue::make_capsule(runs);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    const auto runs = c10::static_intrusive_pointer_cast<Runs>(context->saved_data["runs"].toCapsule());
    const HeadShape shape = runs->shape;
    const Operands operands(*runs, saved[0], saved[1], saved[2]);
    const auto doutput = widened(grads[0]).contiguous(), dqkv = at::empty_like(operands.qkv);
    const auto sums =
        at::zeros({2 * shape.kv_heads, static_cast<std::int64_t>(runs->sum_rows), shape.head_dim}, at::kFloat);
    each_task(runs->list, shape.kv_heads, [&](const Run& run, std::size_t head) {
      float* keys = sums.data_ptr<float>() + head * runs->sum_rows * shape.head_dim;
      cpu::tree_attention_backward(operands.queries(run, head),
                                   {.output = doutput.const_data_ptr<float>() + operands.column(head),
                                    .queries = dqkv.data_ptr<float>() + operands.column(head),
                                    .keys = keys,
                                    .values = keys + sums.numel() / 2,
                                    .prompt_end = run.sums_end});
    });
    for (const Run& run : runs->list) {
      const auto rows_before = [&](std::size_t end) {
        return sums.slice(1, static_cast<std::int64_t>(end - run.prompt_rows), static_cast<std::int64_t>(end));
      };
      if (run.prompt_rows > 0) rows_before(run.prompt_end).add_(rows_before(run.sums_end));
    }
    keys_and_values(dqkv, shape).copy_(sums.slice(1, 0, dqkv.size(0)));
    return {dqkv.to(saved[0].scalar_type()), {}};
  }
};

}  // namespace

at::Tensor tree_attention(const at::Tensor& qkv, std::span<const PromptTree> trees, HeadShape shape,
                          std::int64_t window) {
  if (!has_cpu_kernels(qkv)) return plain::tree_attention(qkv, trees, shape, window);
  TORCH_CHECK(qkv.dim() == 2 && qkv.size(1) == shape.qkv_width(), "tree_attention needs [rows, ", shape.qkv_width(),
              "], got ", qkv.sizes());
  return Attention::apply(qkv.contiguous(), c10::make_intrusive<Runs>(trees, shape, window, qkv.size(0)));
}

TreeAttention plan_tree_attention(std::span<const PromptTree> trees, HeadShape shape, const at::TensorOptions& options,
                                  std::int64_t window) {
  if (gpu::has_flash_attention(shape, options)) return gpu::plan_tree_attention(trees, shape, options.device(), window);
  return [=](const at::Tensor& qkv) { return tree_attention(qkv, trees, shape, window); };
}

}  // namespace troupe
