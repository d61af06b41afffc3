#include <map>
#include <numeric>
#include <ranges>

#include <fmt/ranges.h>

#include <troupe/models/share.hpp>

namespace troupe {
namespace {

/// Some rows or columns of a parameter, and where they start in one rank's share of it.
struct Range {
  std::int64_t first, length, in_share;
};

std::vector<Range> ranges_of(const ParameterSpec& parameter, int axis, const Share& share) {
  const Cut tp_rank = share.tp_rank, ep_rank = axis == 0 && parameter.experts > 0 ? share.ep_rank : Cut();
  const std::int64_t whole = axis == 0 ? parameter.rows() : parameter.columns();
  std::int64_t first = ep_rank.first(whole), in_share = 0;
  if (axis != parameter.split_axis || tp_rank.count == 1) return {{first, ep_rank.length(whole), 0}};
  std::vector<Range> ranges;
  for (std::int64_t matrix = 0; matrix < (axis == 0 ? ep_rank.length(parameter.matrices()) : 1); ++matrix) {
    for (const std::int64_t section : parameter.sections) {
      ranges.push_back({first + tp_rank.first(section), tp_rank.length(section), in_share});
      first += section;
      in_share += tp_rank.length(section);
    }
  }
  return ranges;
}

/// Throws unless `fits(ranks)`, and then lists the counts up to `most` that do.
void require_count(std::int64_t ranks, std::int64_t most, const std::function<bool(std::int64_t)>& fits,
                   std::string_view what, std::string_view divided) {
  if (fits(ranks)) return;
  std::vector<std::int64_t> counts;
  std::ranges::copy_if(std::views::iota(std::int64_t{1}, most + 1), std::back_inserter(counts), fits);
  throw InputError("{} is {}, which does not divide {}. Set it to one of: {}", what, ranks, divided,
                   fmt::join(counts, ", "));
}

/// Whether the ranks can divide the module's heads. Attention may give several ranks the same KV head.
bool divides_heads(const Module& module, std::int64_t ranks) {
  if (const auto* attention = std::get_if<Attention>(&module)) {
    const auto [heads, kv_heads, head_dim] = attention->shape;
    return heads % ranks == 0 && (kv_heads % ranks == 0 || ranks % kv_heads == 0);
  }
  return std::visit([](const auto& one) { return one.indivisible_heads(); }, module) % ranks == 0;
}

std::map<std::string, const WeightSpec*> weights_by_name(const ModelSpec& spec) {
  std::map<std::string, const WeightSpec*> by_name;
  for (const WeightSpec& weight : spec.weights) by_name.emplace(weight.name, &weight);
  return by_name;
}

}  // namespace

std::int64_t indivisible_heads(const ModelSpec& spec) {
  std::int64_t heads = 0;
  for (const Layer& layer : spec.layers) {
    for (const Block& block : layer.blocks)
      heads = std::gcd(heads, std::visit([](const auto& module) { return module.indivisible_heads(); }, block.module));
  }
  return heads;
}

void check_tensor_parallel(const ModelSpec& spec, std::int64_t ranks, std::string_view what) {
  const std::int64_t heads = indivisible_heads(spec);
  require_count(
      ranks, heads, [&](std::int64_t count) { return heads % count == 0; }, what,
      "the key heads of each of the model's layers");
}

void check_expert_parallel(const ModelSpec& spec, std::int64_t ranks, std::string_view what) {
  const std::int64_t experts = spec.routing.experts;
  require_count(
      ranks, experts, [&](std::int64_t count) { return experts % count == 0; }, what,
      fmt::format("the model's {} experts", experts));
}

void check_context_parallel(const ModelSpec& spec, std::int64_t ranks, std::string_view what) {
  const auto fits = [&](std::int64_t count) {
    return std::ranges::all_of(spec.layers,
                               [&](const Layer& layer) { return divides_heads(layer.blocks.front().module, count); });
  };
  constexpr std::int64_t max_ranks = 1024;
  require_count(ranks, max_ranks, fits, what,
                "the heads that a tensor-parallel rank has of each of the model's layers");
}

ModelSpec share_of(const ModelSpec& spec, Cut tp_rank, Cut ep_rank) {
  ModelSpec own = spec;
  own.tp_rank = tp_rank;
  for (Layer& layer : own.layers) {
    for (Block& block : layer.blocks) {
      std::visit([&](auto& module) { module.keep_share_of(tp_rank); }, block.module);
      if (auto* experts = std::get_if<Experts>(&block.module)) experts->is_divided = ep_rank.count > 1;
    }
  }
  own.lay_out_state();
  for (ParameterSpec& parameter : own.parameters) {
    if (parameter.experts > 0) {
      parameter.experts /= ep_rank.count;
      parameter.shape[0] /= ep_rank.count;
    }
    if (!parameter.is_split()) continue;
    for (std::int64_t& section : parameter.sections) section = tp_rank.length(section);
    parameter.shape[parameter.split_axis] = std::reduce(parameter.sections.begin(), parameter.sections.end()) *
                                            (parameter.split_axis == 0 ? parameter.matrices() : 1);
  }
  return own;
}

std::vector<Piece> pieces_of(const ModelSpec& spec, const WeightSpec& weight, const Share& share) {
  const ParameterSpec& parameter = spec.parameters[weight.parameter];
  const Cut rows = share.rows_of(parameter);
  const std::vector<Range> row_ranges = ranges_of(parameter, 0, share), column_ranges = ranges_of(parameter, 1, share);
  const std::int64_t share_rows = row_ranges.back().in_share + row_ranges.back().length;
  const std::int64_t own = rows.first(share_rows), own_end = own + rows.length(share_rows);
  const std::int64_t top = weight.first / parameter.columns(), bottom = top + weight.elements() / parameter.columns();
  std::vector<Piece> pieces;
  for (const Range& range : row_ranges) {
    // These count rows of the whole parameter.
    const std::int64_t shift = range.first - range.in_share, begin = std::max({range.first, own + shift, top});
    const std::int64_t end = std::min({range.first + range.length, own_end + shift, bottom});
    for (const Range& columns : column_ranges) {
      if (begin >= end || columns.length == 0) continue;
      pieces.push_back(
          {{begin - top, end - begin, columns.first, columns.length}, begin - shift - own, columns.in_share});
    }
  }
  return pieces;
}

TensorSources pieces_of(const ModelSpec& spec, const TensorSources& tensors, const Share& share) {
  const auto by_name = weights_by_name(spec);
  TensorSources windows;
  for (const TensorSource& tensor : tensors) {
    const WeightSpec& weight = *by_name.at(tensor.name.substr(tensor.name.rfind('/') + 1));
    for (const Piece& piece : pieces_of(spec, weight, share)) windows.push_back(window_of(tensor, piece.window));
  }
  return windows;
}

TensorSources cut_for_ranks(const ModelSpec& spec, const TensorSources& tensors, std::int64_t ranks) {
  if (ranks == 1) return tensors;
  const auto by_name = weights_by_name(spec);
  TensorSources windows;
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    for (const TensorSource& tensor : tensors) {
      const WeightSpec& weight = *by_name.at(tensor.name);
      if (rank > 0 && !spec.parameters[weight.parameter].is_split()) continue;
      for (const Piece& piece : pieces_of(spec, weight, {.tp_rank = {rank, ranks}})) {
        const Window common = piece.window.within(tensor.window());
        if (common.elements() > 0) windows.push_back(window_of(tensor, common));
      }
    }
  }
  return windows;
}

}  // namespace troupe
