#include <map>
#include <numeric>

#include <fmt/ranges.h>

#include <troupe/models/share.hpp>

namespace troupe {
namespace {

/// Some rows or columns of a parameter, and where they start in one part of it.
struct Range {
  std::int64_t first, length, in_part;
};

std::vector<Range> ranges_of(const ParameterSpec& parameter, int axis, Cut part) {
  if (axis != parameter.split_axis || part.count == 1)
    return {{0, axis == 0 ? parameter.rows() : parameter.columns(), 0}};
  std::vector<Range> ranges;
  std::int64_t first = 0, in_part = 0;
  for (const std::int64_t section : parameter.sections) {
    ranges.push_back({first + part.first(section), part.length(section), in_part});
    first += section;
    in_part += part.length(section);
  }
  return ranges;
}

}  // namespace

void check_parts(const ModelSpec& spec, std::int64_t parts, std::string_view what) {
  const auto [heads, kv_heads, head_dim] = spec.attention;
  if (kv_heads % parts == 0) return;
  std::vector<std::int64_t> divisors;
  for (std::int64_t count = 1; count <= kv_heads; ++count) {
    if (kv_heads % count == 0) divisors.push_back(count);
  }
  throw InputError("{} is {}, which does not divide the model's {} heads and {} key-value heads. Set it to one of: {}",
                   what, parts, heads, kv_heads, fmt::join(divisors, ", "));
}

ModelSpec part_of(const ModelSpec& spec, Cut part) {
  ModelSpec own = spec;
  own.part = part;
  own.attention.heads /= part.count;
  own.attention.kv_heads /= part.count;
  for (ParameterSpec& parameter : own.parameters) {
    if (!parameter.is_split()) continue;
    for (std::int64_t& section : parameter.sections) section = part.length(section);
    parameter.shape[parameter.split_axis] = std::reduce(parameter.sections.begin(), parameter.sections.end());
  }
  return own;
}

std::vector<Piece> pieces_of(const ModelSpec& spec, const WeightSpec& weight, Cut part, Cut rows) {
  const ParameterSpec& parameter = spec.parameters[weight.parameter];
  const std::vector<Range> row_ranges = ranges_of(parameter, 0, part);
  const std::int64_t part_rows = row_ranges.back().in_part + row_ranges.back().length;
  const std::int64_t own = rows.first(part_rows), own_end = own + rows.length(part_rows);
  const std::int64_t top = weight.first / parameter.columns(), bottom = top + weight.shape[0];
  std::vector<Piece> pieces;
  for (const Range& range : row_ranges) {
    // As rows of the whole parameter.
    const std::int64_t shift = range.first - range.in_part, begin = std::max({range.first, own + shift, top});
    const std::int64_t end = std::min({range.first + range.length, own_end + shift, bottom});
    for (const Range& columns : ranges_of(parameter, 1, part)) {
      if (begin >= end || columns.length == 0) continue;
      pieces.push_back(
          {{begin - top, end - begin, columns.first, columns.length}, begin - shift - own, columns.in_part});
    }
  }
  return pieces;
}

TensorSources pieces_of(const ModelSpec& spec, const TensorSources& tensors, Cut part, Cut rows) {
  std::map<std::string, const WeightSpec*> by_name;
  for (const WeightSpec& weight : spec.weights) by_name.emplace(weight.name, &weight);
  TensorSources windows;
  for (const TensorSource& tensor : tensors) {
    const WeightSpec& weight = *by_name.at(tensor.name.substr(tensor.name.find('/') + 1));
    for (const Piece& piece : pieces_of(spec, weight, part, rows)) windows.push_back(window_of(tensor, piece.window));
  }
  return windows;
}

}  // namespace troupe
