#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include <ATen/ops/zeros.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/gpu/ops.hpp>
#include <troupe/models/decode_graphs.hpp>
#include <troupe/models/rope.hpp>

namespace troupe {
namespace {

// A graph's input has this many words for each row, and then the page table.
constexpr std::int64_t words_per_row = 6;
// A larger step computes for much longer than its launches take.
constexpr std::int64_t most_rows = 1024;

/// 1, 2, 3, 4, 6, 8, 12, 16, ... A step reads all the weights whatever its size, so padding costs little.
std::int64_t padded(std::size_t rows) {
  const std::size_t step = std::max<std::size_t>(1, std::bit_floor(rows) / 2);
  return static_cast<std::int64_t>(divide_up(rows, step) * step);
}

std::vector<const void*> addresses_of(const Parameters& parameters) {
  std::vector<const void*> addresses;
  for (const at::Tensor& tensor : parameters.tensors()) addresses.push_back(tensor.const_data_ptr());
  return addresses;
}

/// All graphs are recorded together and destroyed together. In PyTorch after 2.11, destroying one frees the stream's
/// cuBLAS workspace, which the others would go on using.
class RecordedGraphs final : public DecodeGraphs {
 public:
  RecordedGraphs(std::span<const Parameters* const> copies, std::vector<KvPages> cache, std::int64_t max_rows)
      : cache_(std::move(cache)) {
    const ModelSpec& spec = copies.front()->spec();
    const at::Device device = copies.front()->device();
    rope_frequencies_ = rope_frequencies(spec.rope, spec.attention.head_dim).to(device);
    // A row lists the pages of its prompt and its own, and each of the two may end within a page.
    const std::int64_t pages_per_row = std::min(cache_.front().keys.size(0), spec.context / page_tokens + 2);
    input_ = at::zeros({padded(max_rows) * (words_per_row + pages_per_row)}, at::dtype(at::kInt).device(device));

    // The largest comes first, and the others fit into the memory of its temporaries.
    const gpu::Graph* first = nullptr;
    for (std::int64_t rows = padded(max_rows); rows > 0; --rows) {
      if (rows != padded(rows)) continue;
      // A capture can neither load kernels nor give cuBLAS its workspace. Rows of zeros leave the cache as it is.
      forward(*copies.front(), rows);
      for (const Parameters* copy : copies) {
        Step& step = steps_[addresses_of(*copy)][rows];
        step.graph = gpu::driver()->capture(device, [&] { step.hidden = forward(*copy, rows); }, first);
        if (first == nullptr) first = step.graph.get();
      }
    }
    gpu::synchronize(device);
  }

  std::optional<at::Tensor> run(const Parameters& parameters, const DecoderInput& input,
                                const PagedBatch& batch) override {
    const std::int64_t rows = padded(batch.rows.size());
    const auto copy = steps_.find(addresses_of(parameters));
    if (copy == steps_.end() || !copy->second.contains(rows)) return std::nullopt;
    send(input, batch, rows);
    const Step& step = copy->second.at(rows);
    step.graph->replay();
    return step.hidden.narrow(0, 0, std::ssize(batch.rows));
  }

 private:
  struct Step {
    std::unique_ptr<gpu::Graph> graph;
    at::Tensor hidden;
  };

  /// Puts the step's input where the graphs read it.
  void send(const DecoderInput& input, const PagedBatch& batch, std::int64_t rows) const {
    std::vector<std::int32_t> words(words_per_row * rows);
    std::ranges::copy(input.tokens, words.begin());
    std::ranges::copy(input.positions, words.begin() + rows);
    std::memcpy(&words[2 * rows], batch.rows.data(), batch.rows.size() * sizeof(PagedRow));
    words.insert(words.end(), batch.page_table.begin(), batch.page_table.end());
    input_.narrow(0, 0, std::ssize(words)).copy_(gpu::borrow(std::as_bytes(std::span(words)), at::kInt));
  }

  at::Tensor forward(const Parameters& parameters, std::int64_t rows) const {
    const gpu::PagedRows batch{input_.slice(0, 2 * rows, words_per_row * rows).view({rows, -1}),
                               input_.slice(0, words_per_row * rows)};
    const Attend attend = [&](std::size_t layer, const at::Tensor& qkv) {
      const ModelSpec& spec = parameters.spec();
      return gpu::paged_attention(qkv, cache_[layer], batch, spec.attention, spec.layers[layer].window);
    };
    return hidden_states(parameters, {input_.narrow(0, 0, rows), input_.narrow(0, rows, rows), {}, rope_frequencies_},
                         attend);
  }

  std::vector<KvPages> cache_;
  at::Tensor rope_frequencies_;
  /// In int32: the tokens, the positions, the PagedRows, and the page table.
  at::Tensor input_;
  /// By the addresses of the weights, then by the number of rows.
  std::map<std::vector<const void*>, std::map<std::int64_t, Step>> steps_;
};

}  // namespace

std::unique_ptr<DecodeGraphs> record_decode_graphs(std::span<const Parameters* const> copies,
                                                   const std::vector<KvPages>& cache, std::int64_t max_rows) {
  const Parameters& weights = *copies.front();
  if (!gpu::runs(gpu::Op::graphs, weights.device()) ||
      !gpu::has_paged_attention(weights.spec().attention, weights.options())) {
    return nullptr;
  }
  return std::make_unique<RecordedGraphs>(copies, cache, std::min(max_rows, most_rows));
}

}  // namespace troupe
