#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/attention/gpu/cudnn.hpp>
#include <troupe/kernels/attention/gpu/flash.hpp>

namespace troupe::gpu {
namespace {

using Heads = std::array<at::Tensor, 3>;

void add_rows(std::vector<std::int64_t>& list, std::int64_t first, std::int64_t end) {
  for (; first < end; ++first) list.push_back(first);
}

/// Every segment attends to itself. Then, for each depth of the forest, all descendants of each segment there attend to
/// it together. The results merge by their log-sum-exp. A `Call` is Flash or Cudnn.
template <class Call>
class ByDepth {
 public:
  /// Both calls are still empty. The first is causal, and the second is not.
  ByDepth(std::span<const Segment> segments, at::Device device, Call to_own, const Call& to_ancestors)
      : own_(std::move(to_own)) {
    std::vector<std::vector<std::int64_t>> descendants(segments.size());
    std::vector<std::size_t> depths;
    for (const Segment& segment : segments) {
      own_.add(segment.rows, segment.rows);
      depths.push_back(segment.parent == no_parent ? 0 : depths[segment.parent] + 1);
      for (int i = segment.parent; i != no_parent; i = segments[i].parent)
        add_rows(descendants[i], segment.first_row, segment.end_row());
    }
    own_.send_to(device);
    levels_.resize(std::ranges::max(depths), {to_ancestors});
    for (std::size_t depth = 0; depth < levels_.size(); ++depth) {
      Level& level = levels_[depth];
      std::vector<std::int64_t> queries, keys;
      for (std::size_t i = 0; i < segments.size(); ++i) {
        if (depths[i] != depth || descendants[i].empty()) continue;
        level.call.add(std::ssize(descendants[i]), segments[i].rows);
        queries.insert(queries.end(), descendants[i].begin(), descendants[i].end());
        add_rows(keys, segments[i].first_row, segments[i].end_row());
      }
      level.call.send_to(device);
      level.query_rows = upload<std::int64_t>(queries, at::kLong, device);
      level.key_rows = upload<std::int64_t>(keys, at::kLong, device);
    }
  }

  std::array<at::Tensor, 2> forward(const Heads& heads) const {
    const auto& [q, k, v] = heads;
    const auto [output, log_sum] = own_.forward(q, k, v);
    for (const Level& level : levels_) {
      const auto [part, part_log_sum] = level.call.forward(level.of_queries(q), level.of_keys(k), level.of_keys(v));
      const at::Tensor merged = at::empty_like(part_log_sum);
      const Launch launch(output);
      launch(simt::MergeAncestors{{},
                                  launch.values(output),
                                  launch.values(part),
                                  launch.floats(log_sum),
                                  launch.floats(part_log_sum),
                                  launch.floats(merged),
                                  launch.address<const std::int64_t>(level.query_rows),
                                  output.size(0),
                                  part.size(0),
                                  output.size(1),
                                  output.size(2)});
      log_sum.index_copy_(1, level.query_rows, merged);
    }
    return {output, log_sum};
  }

  Heads backward(const at::Tensor& doutput, const Heads& heads, const at::Tensor& output,
                 const at::Tensor& log_sum) const {
    const auto& [q, k, v] = heads;
    const auto [dq, dk, dv] = own_.backward(doutput, q, k, v, output, log_sum);
    for (const Level& level : levels_) {
      const auto [part_q, part_k, part_v] =
          level.call.backward(level.of_queries(doutput), level.of_queries(q), level.of_keys(k), level.of_keys(v),
                              level.of_queries(output), level.of_queries(log_sum, 1));
      dq.index_add_(0, level.query_rows, part_q);
      dk.index_add_(0, level.key_rows, part_k);
      dv.index_add_(0, level.key_rows, part_v);
    }
    return {dq, dk, dv};
  }

 private:
  struct Level {
    at::Tensor of_queries(const at::Tensor& x, int axis = 0) const { return x.index_select(axis, query_rows); }
    at::Tensor of_keys(const at::Tensor& x) const { return x.index_select(0, key_rows); }

    Call call;
    at::Tensor query_rows, key_rows;
  };

  Call own_;
  std::vector<Level> levels_;
};

/// Flash attention counts a window back from a sequence's last key, so segments of different lengths cannot share their
/// ancestors' keys. Each gets a copy of those that it sees, in front of its own. The backward pass copies them again.
class Windowed {
 public:
  Windowed(std::span<const Segment> segments, at::Device device, std::int64_t window)
      : flash_(/*causal=*/true, window) {
    std::vector<std::int64_t> keys, key_ends;
    for (const Segment& segment : segments) {
      const std::int64_t inherited = std::min(segment.position, window - 1);
      flash_.add(segment.rows, inherited + segment.rows);
      // They are the last of the parent's keys.
      for (std::int64_t i = inherited; i > 0; --i) keys.push_back(keys[key_ends[segment.parent] - i]);
      add_rows(keys, segment.first_row, segment.end_row());
      key_ends.push_back(std::ssize(keys));
    }
    flash_.send_to(device);
    key_rows_ = upload<std::int64_t>(keys, at::kLong, device);
  }

  std::array<at::Tensor, 2> forward(const Heads& heads) const {
    const auto& [q, k, v] = heads;
    return flash_.forward(q, copied(k), copied(v));
  }

  Heads backward(const at::Tensor& doutput, const Heads& heads, const at::Tensor& output,
                 const at::Tensor& log_sum) const {
    const auto& [q, k, v] = heads;
    const auto [dq, dk, dv] = flash_.backward(doutput, q, copied(k), copied(v), output, log_sum);
    return {dq, summed(k, dk), summed(v, dv)};
  }

 private:
  at::Tensor copied(const at::Tensor& x) const { return x.index_select(0, key_rows_); }
  /// Returns the gradient of `x` from that of its copies.
  at::Tensor summed(const at::Tensor& x, const at::Tensor& dcopies) const {
    return at::zeros(x.sizes(), x.options().dtype(at::kFloat))
        .index_add_(0, key_rows_, widened(dcopies))
        .to(x.scalar_type());
  }

  Flash flash_;
  at::Tensor key_rows_;
};

template <class Plan>
ForestAttention following(std::shared_ptr<Plan> plan, HeadShape shape, std::int64_t rows) {
  return [plan = std::move(plan), shape, rows](const Recomputable& qkv) {
    TORCH_CHECK(qkv.value.size(0) == rows, "forest_attention needs ", rows, " rows, got ", qkv.value.sizes());
    const ManualGradient op({qkv.value});
    const std::array<at::Tensor, 2> results = plan->forward(split_rows(qkv.value.contiguous(), shape));
    return op.result(results[0].reshape({rows, -1}), [plan, shape, saved = qkv.saved(), results](const at::Tensor& dy) {
      const auto& [output, log_sum] = results;
      const Heads heads = split_rows(saved().contiguous(), shape);
      return Tensors{
          at::cat(plan->backward(dy.contiguous().view(output.sizes()), heads, output, log_sum), 1).flatten(1)};
    });
  };
}

}  // namespace

ForestAttention plan_forest_attention(std::span<const Segment> segments, HeadShape shape, at::Device device,
                                      std::int64_t window, bool with_cudnn) {
  const std::int64_t rows = segments.back().end_row();
  if (std::ranges::all_of(segments, [&](const Segment& one) { return one.position + one.rows <= window; })) {
    const auto by_depth = [&]<class Call>(const Call& to_own, const Call& to_ancestors) {
      return following(std::make_shared<ByDepth<Call>>(segments, device, to_own, to_ancestors), shape, rows);
    };
    return with_cudnn ? by_depth(Cudnn(/*causal=*/true, shape), Cudnn(/*causal=*/false, shape))
                      : by_depth(Flash(/*causal=*/true), Flash(/*causal=*/false));
  }
  return following(std::make_shared<Windowed>(segments, device, window), shape, rows);
}

}  // namespace troupe::gpu
