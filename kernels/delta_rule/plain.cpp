#include <cmath>
#include <numeric>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/delta_rule/delta_rule.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe::plain {
namespace {

constexpr std::int64_t chunk_rows = DeltaShape::chunk_rows;

/// Puts a row of zeros first, which an index that is shifted by 1 then gives for -1.
at::Tensor behind_zeros(const at::Tensor& x) { return at::cat({at::zeros(x.slice(0, 0, 1).sizes(), x.options()), x}); }

/// Returns q, k and v, each [rows, value_heads, its dimension].
std::array<at::Tensor, 3> heads_of(const at::Tensor& mixed, DeltaShape shape) {
  const auto parts = mixed.split_with_sizes({shape.key_width(), shape.key_width(), shape.value_width()}, 1);
  const auto unit = [&](const at::Tensor& all) {
    const auto x = all.unflatten(1, {shape.key_heads, 1, shape.key_dim});
    const auto normal = x.mul(x.square().sum(-1, true).add(1e-6).rsqrt());
    return normal.expand({-1, -1, shape.value_heads / shape.key_heads, -1}).flatten(1, 2);
  };
  return {unit(parts[0]).div(std::sqrt(shape.key_dim)), unit(parts[1]),
          parts[2].unflatten(1, {shape.value_heads, shape.value_dim})};
}

/// Returns the inverse of I + `lower`, which is strictly lower triangular. It inverts diagonal blocks of twice the size
/// in each round, from products alone.
at::Tensor inverse_of_unit(const at::Tensor& lower) {
  const auto known = lower.detach(), columns = at::arange(chunk_rows, lower.options().dtype(at::kLong));
  // Two places lie in the same block of 2^n if this is below 2^n.
  const auto apart = columns.unsqueeze(1).bitwise_xor(columns);
  auto inverse = apart.eq(0).to(lower.scalar_type());
  for (std::int64_t size = 1; size < chunk_rows; size *= 2) {
    const auto corners = known.masked_fill(apart.lt(size).logical_or(apart.ge(2 * size)), 0);
    inverse = inverse.sub(inverse.matmul(corners).matmul(inverse));
  }
  // This term is 0, and carries the inverse's gradient without a graph of those rounds.
  return lower.requires_grad() ? inverse.sub(inverse.matmul(lower.sub(known)).matmul(inverse)) : inverse;
}

}  // namespace

ChunkedRule::ChunkedRule(std::span<const Segment> segments, DeltaShape shape, at::Device device) : shape_(shape) {
  const std::vector<Chunk> chunks = chunks_of(segments);
  std::vector<std::int64_t> wave_of, in_wave;
  for (const Chunk& chunk : chunks) {
    wave_of.push_back(chunk.parent == no_parent ? 0 : wave_of[chunk.parent] + 1);
    if (wave_of.back() == std::ssize(waves_)) waves_.push_back(0);
    in_wave.push_back(waves_[wave_of.back()]++);
  }
  std::vector<std::int64_t> starts(waves_.size()), parents(chunks.size()), rows(chunks.size() * chunk_rows), places;
  std::exclusive_scan(waves_.begin(), waves_.end(), starts.begin(), std::int64_t{0});
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const std::int64_t sorted = starts[wave_of[i]] + in_wave[i];
    if (chunks[i].parent != no_parent) parents[sorted] = in_wave[chunks[i].parent];
    for (std::int64_t row = 0; row < chunks[i].rows; ++row) {
      places.push_back(sorted * chunk_rows + row);
      rows[places.back()] = chunks[i].first_row + row + 1;
    }
  }
  std::vector<std::int64_t> last_chunks;
  for (const Segment& segment : segments) last_chunks.push_back(places[segment.end_row() - 1] / chunk_rows);
  parents_ = at::tensor(parents).to(device).split_with_sizes(waves_);
  rows_ = at::tensor(rows).to(device);
  places_ = at::tensor(places).to(device);
  last_chunks_ = at::tensor(last_chunks).to(device);
}

at::Tensor ChunkedRule::in_chunks(const at::Tensor& x) const {
  return behind_zeros(x).index_select(0, rows_).unflatten(0, {-1, chunk_rows}).transpose(1, 2).contiguous();
}

// cpu/chunk.cpp explains the formulas.
at::Tensor ChunkedRule::operator()(const at::Tensor& mixed, const at::Tensor& log_decay, const at::Tensor& beta,
                                   at::Tensor* matrices) const {
  const auto heads = heads_of(mixed, shape_);
  const auto q = in_chunks(heads[0]), k = in_chunks(heads[1]), v = in_chunks(heads[2]);
  const auto logs = in_chunks(log_decay.unsqueeze(-1)), rate = in_chunks(beta.unsqueeze(-1));
  // Each pair has a sum of its own, since the difference of two long sums would lose precision.
  const auto decays = logs.expand({-1, -1, -1, chunk_rows}).tril(-1).cumsum(-2).exp().tril();
  const auto from_start = logs.cumsum(-2).exp(), to_end = decays.select(-2, -1).unsqueeze(-1);
  const auto solve = inverse_of_unit(k.matmul(k.mT()).mul(decays).mul(rate).tril(-1)).mul(rate.mT());

  const auto by_wave = [&](const at::Tensor& x) { return x.split_with_sizes(waves_); };
  const Tensors values = by_wave(solve.matmul(v)), read_keys = by_wave(solve.matmul(k.mul(from_start)));
  const Tensors written_keys = by_wave(k.mul(to_end).mT()), kept = by_wave(from_start.slice(-2, -1));
  Tensors before, written, after;
  for (std::size_t wave = 0; wave < waves_.size(); ++wave) {
    if (wave > 0) {
      before.push_back(after.back().index_select(0, parents_[wave]));
    } else if (matrices != nullptr) {
      before.push_back(*matrices);
    } else {
      before.push_back(at::zeros({waves_[0], shape_.value_heads, shape_.key_dim, shape_.value_dim}, q.options()));
    }
    written.push_back(values[wave].sub(read_keys[wave].matmul(before.back())));
    after.push_back(before.back().mul(kept[wave]).add(written_keys[wave].matmul(written.back())));
  }
  if (matrices != nullptr) *matrices = at::cat(after).index_select(0, last_chunks_);
  const auto output =
      q.mul(from_start).matmul(at::cat(before)).add(q.matmul(k.mT()).mul(decays).matmul(at::cat(written)));
  return output.transpose(1, 2).reshape({-1, shape_.value_width()}).index_select(0, places_);
}

ForestDeltaRule plan_delta_rule(std::span<const Segment> segments, DeltaShape shape, at::Device device) {
  const auto previous = at::tensor(previous_rows(segments)).add(1).to(device);
  return [rule = std::make_shared<ChunkedRule>(segments, shape, device), previous](const DeltaInput& input) {
    const Tensors taps = widened(input.filter).unbind(1);
    auto seen = widened(input.qkv), sum = seen.mul(taps.back());
    for (std::size_t tap = taps.size() - 1; tap-- > 0;) {
      seen = behind_zeros(seen).index_select(0, previous);
      sum = sum.addcmul(seen, taps[tap]);
    }
    return (*rule)(at::silu(sum), input.log_decay, input.beta).to(input.qkv.scalar_type());
  };
}

at::Tensor cached_delta_rule(const DeltaInput& input, const DeltaStates& states, std::span<const StateRun> runs,
                             DeltaShape shape) {
  const auto qkv = widened(input.qkv), filter = widened(input.filter).t();
  Tensors outputs;
  for (const auto& [first_row, rows, from, to] : runs) {
    const auto start = [&, slot = from](const at::Tensor& slots) {
      return slot == no_state ? at::zeros(slots[0].sizes(), qkv.options()) : slots[slot].to(qkv.scalar_type());
    };
    auto recent = start(states.recent), matrices = start(states.matrices);
    for (std::int64_t row = first_row; row < first_row + rows; ++row) {
      const auto seen = at::cat({recent, qkv.narrow(0, row, 1)});
      recent = seen.slice(0, 1);
      const auto [q, k, v] = heads_of(at::silu(seen.mul(filter).sum(0, true)), shape);
      const auto read = [&](const at::Tensor& x) { return x.transpose(0, 1).matmul(matrices); };
      const auto per_head = [&](const at::Tensor& x) { return x[row].reshape({-1, 1, 1}); };
      matrices = matrices.mul(per_head(input.log_decay).exp());
      matrices = matrices.add(k[0].unsqueeze(-1).mul(v.transpose(0, 1).sub(read(k)).mul(per_head(input.beta))));
      outputs.push_back(read(q).view({1, -1}));
    }
    states.recent[to].copy_(recent);
    states.matrices[to].copy_(matrices);
  }
  return at::cat(outputs).to(input.qkv.scalar_type());
}

}  // namespace troupe::plain
