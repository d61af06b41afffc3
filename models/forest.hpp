#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <troupe/kernels/layouts.hpp>

namespace troupe {

/// Sequences of tokens as the paths of some trees, so that what several begin with is computed once. Each token has one
/// row, and the rows lie end to end without padding. Tokens may come with their routes, and then share a row only if
/// those are the same too.
class Forest {
 public:
  using Routes = std::span<const std::uint16_t>;

  /// Adds a segment that goes on from the end of `parent`, and returns its index. With no tokens, it returns `parent`.
  int add(int parent, std::span<const std::int32_t> tokens, Routes routes = {});

  /// Returns the number of tokens at the start of `sequence` that add_sequence() would share.
  std::int64_t shared_tokens(std::span<const std::int32_t> sequence) const { return match(sequence, {}).tokens; }
  /// Adds the rows that a path of these tokens lacks, and returns the segment that it ends with. No row moves, but a
  /// segment may be cut in two, which changes the indices of those after it.
  int add_sequence(std::span<const std::int32_t> sequence, Routes routes = {});

  const std::vector<Segment>& segments() const { return segments_; }
  const std::vector<std::int64_t>& tokens() const { return tokens_; }
  /// It has the route of each row, or is empty if no token came with one.
  Routes routes() const { return routes_; }
  std::int64_t rows() const { return std::ssize(tokens_); }
  std::vector<std::int64_t> positions() const;

 private:
  /// The first `tokens` of a sequence are a path that ends in this segment.
  struct Match {
    int segment = no_parent;
    std::int64_t tokens = 0;
  };

  Match match(std::span<const std::int32_t> sequence, Routes routes) const;
  /// Leaves the segment its first `rows`, and gives the others to a new child.
  void cut(int segment, std::int64_t rows);

  std::vector<Segment> segments_;
  std::vector<std::int64_t> tokens_;
  std::vector<std::uint16_t> routes_;
  std::size_t route_width_ = 0;
};

}  // namespace troupe
