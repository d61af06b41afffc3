#include <map>
#include <numeric>

#include <fmt/ranges.h>

#include <troupe/models/share.hpp>

namespace troupe {
namespace {

/// Some rows or columns of a parameter, and where they start in one rank's share of it.
struct Range {
  std::int64_t first, length, in_share;
};

std::vector<Range> ranges_of(const ParameterSpec& parameter, int axis, Cut tp_rank) {
  if (axis != parameter.split_axis || tp_rank.count == 1)
    return {{0, axis == 0 ? parameter.rows() : parameter.columns(), 0}};
  std::vector<Range> ranges;
  std::int64_t first = 0, in_share = 0;
  for (const std::int64_t section : parameter.sections) {
    ranges.push_back({first + tp_rank.first(section), tp_rank.length(section), in_share});
    first += section;
    in_share += tp_rank.length(section);
  }
  return ranges;
}

}  // namespace

void check_tensor_parallel(const ModelSpec& spec, std::int64_t ranks, std::string_view what) {
  std::int64_t heads = 0;
  for (const Layer& layer : spec.layers) {
    for (const Block& block : layer.blocks)
      heads = std::gcd(heads, std::visit([](const auto& module) { return module.indivisible_heads(); }, block.module));
  }
  if (heads % ranks == 0) return;
  std::vector<std::int64_t> divisors;
  for (std::int64_t count = 1; count <= heads; ++count) {
    if (heads % count == 0) divisors.push_back(count);
  }
  throw InputError("{} is {}, which does not divide the key heads of each of the model's layers. Set it to one of: {}",
                   what, ranks, fmt::join(divisors, ", "));
}

ModelSpec share_of(const ModelSpec& spec, Cut tp_rank) {
  ModelSpec own = spec;
  own.tp_rank = tp_rank;
  for (Layer& layer : own.layers) {
    for (Block& block : layer.blocks) std::visit([&](auto& module) { module.keep_share_of(tp_rank); }, block.module);
  }
  own.lay_out_state();
  for (ParameterSpec& parameter : own.parameters) {
    if (!parameter.is_split()) continue;
    for (std::int64_t& section : parameter.sections) section = tp_rank.length(section);
    parameter.shape[parameter.split_axis] = std::reduce(parameter.sections.begin(), parameter.sections.end());
  }
  return own;
}

std::vector<Piece> pieces_of(const ModelSpec& spec, const WeightSpec& weight, Cut tp_rank, Cut rows) {
  const ParameterSpec& parameter = spec.parameters[weight.parameter];
  const std::vector<Range> row_ranges = ranges_of(parameter, 0, tp_rank);
  const std::int64_t share_rows = row_ranges.back().in_share + row_ranges.back().length;
  const std::int64_t own = rows.first(share_rows), own_end = own + rows.length(share_rows);
  const std::int64_t top = weight.first / parameter.columns(), bottom = top + weight.shape[0];
  std::vector<Piece> pieces;
  for (const Range& range : row_ranges) {
    // As rows of the whole parameter.
    const std::int64_t shift = range.first - range.in_share, begin = std::max({range.first, own + shift, top});
    const std::int64_t end = std::min({range.first + range.length, own_end + shift, bottom});
    for (const Range& columns : ranges_of(parameter, 1, tp_rank)) {
      if (begin >= end || columns.length == 0) continue;
      pieces.push_back(
          {{begin - top, end - begin, columns.first, columns.length}, begin - shift - own, columns.in_share});
    }
  }
  return pieces;
}

TensorSources pieces_of(const ModelSpec& spec, const TensorSources& tensors, Cut tp_rank, Cut rows) {
  std::map<std::string, const WeightSpec*> by_name;
  for (const WeightSpec& weight : spec.weights) by_name.emplace(weight.name, &weight);
  TensorSources windows;
  for (const TensorSource& tensor : tensors) {
    const WeightSpec& weight = *by_name.at(tensor.name.substr(tensor.name.rfind('/') + 1));
    for (const Piece& piece : pieces_of(spec, weight, tp_rank, rows))
      windows.push_back(window_of(tensor, piece.window));
  }
  return windows;
}

}  // namespace troupe
