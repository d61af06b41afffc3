#pragma once

#include <cstdint>
#include <limits>
#include <vector>

/// These types say how batches and weights lie in memory. The file has no tensors, so that schedulers and SIMD code can
/// include it.
namespace troupe {

/// A panel of a packed matrix has this many output columns: two AVX-512 vectors.
inline constexpr std::int64_t panel_width = 32;

/// In int8, this many consecutive weights of one output share a scale.
inline constexpr std::size_t scale_depth = 64;

/// A page of the KV cache has this many tokens: one AVX-512 vector of keys per dimension.
inline constexpr std::int32_t page_tokens = 16;

/// A sliding window is the number of tokens that one attends to, itself included. No sequence fills this one.
inline constexpr std::int64_t no_window = std::numeric_limits<std::int32_t>::max();

/// The first `length` tokens of the pages that a page table lists from entry `first` on.
struct PageRun {
  std::int32_t first = 0, length = 0;
};

/// What one token attends to: a shared prefix, then its own sequence, whose last token it is.
struct PagedRow {
  PageRun prefix, own;

  /// Whether it is the next token of the same sequence.
  bool follows(const PagedRow& other) const {
    return own.first == other.own.first && own.length == other.own.length + 1;
  }
};

/// Consecutive rows of one sequence, which take the recurrent state in slot `from` on to slot `to`. The two may be the
/// same slot. No run of a batch writes a slot that another reads.
struct StateRun {
  std::int32_t first_row = 0, rows = 0, from = 0, to = 0;
};

/// In place of a slot, this is the state before a sequence's first token.
inline constexpr std::int32_t no_state = -1;

/// The pages and the slots of recurrent state that a sampler has for each layer.
struct CacheSize {
  std::int64_t pages = 0, states = 0;
};

struct PagedBatch {
  std::vector<std::int32_t> page_table;
  std::vector<PagedRow> rows;
  /// They cover all rows, in a model that has recurrent layers.
  std::vector<StateRun> runs;
  /// Whether long runs may take the chunked form, whose roundings depend on how a sequence is cut into runs.
  bool allows_chunks = true;
};

/// A token's route lists the experts that it went to: those of each layer that has experts, in rising order. This
/// stands in their place in a layer that did not compute the token.
inline constexpr std::uint16_t no_expert = UINT16_MAX;

inline constexpr int no_parent = -1;

/// Consecutive tokens of a forest, which go on from the end of their parent. Each attends to all of its segment's
/// ancestors, and to its own segment up to itself.
///
/// In a list of segments none is empty, their rows follow each other without gaps, and parents come first.
struct Segment {
  int parent = no_parent;
  /// `position` is that of its first token, and so the number of tokens in its ancestors.
  std::int64_t first_row = 0, rows = 0, position = 0;

  std::int64_t end_row() const { return first_row + rows; }
};

enum class Activation : std::uint8_t { sigmoid, silu, softplus, gelu, gelu_tanh };

struct HeadShape {
  std::int64_t heads = 0, kv_heads = 0, head_dim = 0;

  /// Returns the width of a row that holds queries, keys and values, in that order.
  std::int64_t qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }
};

/// The heads of a gated delta layer. Each key head serves the same number of consecutive value heads.
struct DeltaShape {
  static constexpr std::int64_t max_taps = 8;
  /// The chunked form takes this many tokens at once.
  static constexpr std::int64_t chunk_rows = 64;

  std::int64_t key_heads = 0, value_heads = 0, key_dim = 0, value_dim = 0;
  /// The convolution sees this many tokens, the present one included.
  std::int64_t taps = 0;

  std::int64_t key_width() const { return key_heads * key_dim; }
  std::int64_t value_width() const { return value_heads * value_dim; }
  /// Returns the width of a row that holds queries, keys and values, in that order.
  std::int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  /// These return the number of values in one sequence's matrices, and in its whole state.
  std::int64_t matrix_values() const { return key_dim * value_width(); }
  std::int64_t state_values() const { return matrix_values() + (taps - 1) * qkv_width(); }
};

}  // namespace troupe
