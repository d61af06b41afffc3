#include <algorithm>
#include <bit>
#include <cstring>

#include <ATen/ops/empty.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/gpu/ops.hpp>
#include <troupe/models/decode_graphs.hpp>
#include <troupe/models/rope.hpp>

namespace troupe {
namespace {

// Of the input, before the page table.
constexpr std::int64_t words_per_row = 6;

/// 1, 2, 3, 4, 6, 8, 12, 16, ... A step reads all the weights whatever its size, so padding costs little.
std::int64_t padded(std::size_t rows) {
  const std::size_t step = std::max<std::size_t>(1, std::bit_floor(rows) / 2);
  return static_cast<std::int64_t>(divide_up(rows, step) * step);
}

}  // namespace

DecodeGraphs::DecodeGraphs(const ModelSpec& spec, std::vector<KvPages> cache)
    : cache_(std::move(cache)),
      rope_frequencies_(rope_frequencies(spec.rope, spec.attention.head_dim).to(cache_.front().keys.device())) {}

at::Tensor DecodeGraphs::run(const Parameters& parameters, const DecoderInput& input, const PagedBatch& batch) {
  const std::int64_t rows = padded(batch.rows.size());
  send(input, batch, rows);
  auto& by_rows = copy_for(parameters).by_rows;
  if (const auto found = by_rows.find(rows); found != by_rows.end()) {
    found->second.graph->replay();
    return found->second.hidden.narrow(0, 0, std::ssize(batch.rows));
  }
  // First for real, which also loads the kernels and gives cuBLAS its workspace: a capture can do neither.
  const at::Tensor hidden = forward(parameters, rows);
  try {
    Step step;
    step.graph = gpu::driver()->capture(
        parameters.device(), [&] { step.hidden = forward(parameters, rows); },
        by_rows.empty() ? nullptr : by_rows.begin()->second.graph.get());
    by_rows.emplace(rows, std::move(step));
  } catch (const c10::OutOfMemoryError&) {
    // A capture cannot take back the blocks that LibTorch has cached. The next step of this size tries again.
    gpu::release_cached(parameters.device());
  }
  return hidden.narrow(0, 0, std::ssize(batch.rows));
}

void DecodeGraphs::send(const DecoderInput& input, const PagedBatch& batch, std::int64_t rows) {
  std::vector<std::int32_t> words(words_per_row * rows);
  std::ranges::copy(input.tokens, words.begin());
  std::ranges::copy(input.positions, words.begin() + rows);
  std::memcpy(&words[2 * rows], batch.rows.data(), batch.rows.size() * sizeof(PagedRow));
  words.insert(words.end(), batch.page_table.begin(), batch.page_table.end());
  if (!input_.defined() || input_.numel() < std::ssize(words)) {
    copies_.clear();
    constexpr std::int64_t usual_words = 1 << 18;
    input_ = at::empty({std::max(usual_words, 2 * std::ssize(words))}, rope_frequencies_.options().dtype(at::kInt));
  }
  input_.narrow(0, 0, std::ssize(words)).copy_(gpu::borrow(std::as_bytes(std::span(words)), at::kInt));
}

at::Tensor DecodeGraphs::forward(const Parameters& parameters, std::int64_t rows) const {
  const gpu::PagedRows batch{input_.slice(0, 2 * rows, words_per_row * rows).view({rows, -1}),
                             input_.slice(0, words_per_row * rows)};
  const Attend attend = [&](std::size_t layer, const at::Tensor& qkv) {
    const ModelSpec& spec = parameters.spec();
    return gpu::paged_attention(qkv, cache_[layer], batch, spec.attention, spec.layers[layer].window);
  };
  return hidden_states(parameters, {input_.narrow(0, 0, rows), input_.narrow(0, rows, rows), {}, rope_frequencies_},
                       attend);
}

DecodeGraphs::Copy& DecodeGraphs::copy_for(const Parameters& parameters) {
  std::vector<const void*> addresses;
  for (const at::Tensor& tensor : parameters.tensors()) addresses.push_back(tensor.const_data_ptr());
  if (const auto found = std::ranges::find(copies_, addresses, &Copy::addresses); found != copies_.end()) {
    copies_.splice(copies_.begin(), copies_, found);
    return copies_.front();
  }
  // Weights that were offloaded come back to another place.
  if (copies_.size() == 2) copies_.clear();
  return copies_.emplace_front(std::move(addresses));
}

}  // namespace troupe
