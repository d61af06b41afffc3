#pragma once

#include <functional>
#include <span>
#include <vector>

#include <troupe/kernels/autograd.hpp>
#include <troupe/kernels/layouts.hpp>

/// These ops compute the gated delta rule, with the convolution before it. A causal convolution of each channel and
/// SiLU give a token's q, k and v. Then q and k get unit length, and q is divided by sqrt(key_dim). Each value head has
/// a matrix S [key_dim, value_dim] in float32, which starts at 0. For each token:
///
///     S = exp(log_decay) S;   S += k (beta (v - S'k))';   output = S'q
///
/// The recurrent form does just that. The chunked form gets the same from matrix products over `chunk_rows` tokens.
/// Both return [rows, value_width]. A plan serves all such layers of a pass. Making it waits until a GPU has received
/// it.
namespace troupe {

struct DeltaInput {
  /// It is [rows, qkv_width], before the convolution. Its rows may lie any distance apart.
  at::Tensor qkv;
  /// It is [qkv_width, taps]. The last tap is for the present token.
  at::Tensor filter;
  /// Both are [rows, value_heads], in at least float32.
  at::Tensor log_decay, beta;
};

/// Each segment starts from the matrices and the last convolution inputs of its parent, and sends gradients back into
/// both.
using ForestDeltaRule = std::function<at::Tensor(const DeltaInput& input)>;
ForestDeltaRule plan_delta_rule(std::span<const Segment> segments, DeltaShape shape, const at::TensorOptions& options);

/// One layer's slots of recurrent state, in float32.
struct DeltaStates {
  at::Tensor recent;    // [slots, taps - 1, qkv_width]: the last inputs of the convolution, from the oldest on
  at::Tensor matrices;  // [slots, value_heads, key_dim, value_dim]
};

/// The slots start uninitialised.
DeltaStates make_delta_states(std::int64_t slots, DeltaShape shape, at::Device device);

/// Takes each run of the batch from one slot to another. It has no backward pass.
using CachedDeltaRule = std::function<at::Tensor(const DeltaInput& input, const DeltaStates& states)>;
/// `batch` must outlive the plan.
CachedDeltaRule plan_cached_delta_rule(const PagedBatch& batch, DeltaShape shape, const at::TensorOptions& options);

/// Whether a run is long enough to gain from the chunked form, and may take it.
inline bool takes_chunks(const PagedBatch& batch, const StateRun& run) { return batch.allows_chunks && run.rows >= 16; }

/// Up to `chunk_rows` rows of one segment.
struct Chunk {
  std::int64_t first_row = 0, rows = 0;
  /// It starts from the matrices of this chunk, which comes earlier in the list.
  int parent = no_parent;
};

std::vector<Chunk> chunks_of(std::span<const Segment> segments);

/// For each row, returns the row of the token before it, or -1 at the start of a sequence.
std::vector<std::int64_t> previous_rows(std::span<const Segment> segments);

namespace plain {

/// Plans the chunked form as batched products. A GPU trains with it.
ForestDeltaRule plan_delta_rule(std::span<const Segment> segments, DeltaShape shape, at::Device device);
/// Computes the recurrent form.
at::Tensor cached_delta_rule(const DeltaInput& input, const DeltaStates& states, std::span<const StateRun> runs,
                             DeltaShape shape);

/// The chunked form without the convolution. It takes the chunks of all sequences side by side.
class ChunkedRule {
 public:
  ChunkedRule(std::span<const Segment> segments, DeltaShape shape, at::Device device);

  /// `mixed` is the convolution's output. If every segment is a root, `matrices` may point to those that each starts
  /// with, which are then replaced by those that it ends with.
  at::Tensor operator()(const at::Tensor& mixed, const at::Tensor& log_decay, const at::Tensor& beta,
                        at::Tensor* matrices = nullptr) const;

 private:
  /// Turns [rows, heads, n] into [chunks, heads, chunk_rows, n]. The zeros that pad a chunk change no matrix.
  at::Tensor in_chunks(const at::Tensor& x) const;

  DeltaShape shape_;
  /// Chunks are sorted into waves by how many come before them in their sequence. These are the sizes of the waves.
  std::vector<std::int64_t> waves_;
  /// They give each chunk the place of its parent in the wave before.
  Tensors parents_;
  /// These hold the row at each place of the chunks, the place of each row, and the last chunk of each segment.
  at::Tensor rows_, places_, last_chunks_;
};

}  // namespace plain

namespace gpu {

/// Computes the recurrent form. `runs` are StateRuns on the device, as int32 [runs, 4], and a run of zeros only pads
/// them. What it launches depends only on the numbers of rows and runs, so a graph of it serves any batch of that size.
at::Tensor delta_steps(const DeltaInput& input, const DeltaStates& states, const at::Tensor& runs, DeltaShape shape);
CachedDeltaRule plan_cached_delta_rule(const PagedBatch& batch, DeltaShape shape, at::Device device);

}  // namespace gpu
}  // namespace troupe
