#include <numeric>

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include <troupe/models/forest_pass.hpp>
#include <troupe/models/route_counts.hpp>
#include <troupe/models/split_sequences.hpp>

namespace troupe {

ForestPass::ForestPass(const Parameters& parameters, const Forest& forest, std::span<const std::int64_t> outputs,
                       const PassOptions& options)
    : parameters_(parameters), options_(options), outputs_(std::ssize(outputs)), segments_(forest.segments()) {
  if (options.cp_group != nullptr) cp_rank_ = {options.cp_group->rank(), options.cp_group->size()};
  const std::int64_t each = cp_rank_.largest(forest.rows()), first_row = cp_rank_.first(forest.rows());
  rows_ = cp_rank_.length(forest.rows());
  if (const std::int64_t padding = each * cp_rank_.count - forest.rows(); padding > 0)
    segments_.push_back({no_parent, forest.rows(), padding});

  const at::Device device = parameters.device();
  const auto own_rows = [&](std::span<const std::int64_t> column) {
    std::vector<std::int64_t> own(each);
    std::ranges::copy(column.subspan(first_row, rows_), own.begin());
    return indices_on(device, own);
  };
  input_ = {own_rows(forest.tokens()), own_rows(forest.positions()),
            is_split() ? indices_on(device, plan_handover(outputs, each)) : indices_on(device, outputs),
            rope_frequencies(parameters.spec(), device)};

  const std::int64_t spare = is_split() ? 1 : 0, computed = input_.outputs.size(0) - spare;
  input_.real_rows = {0, rows_, static_cast<double>(rows_) / static_cast<double>(forest.rows())};
  input_.real_outputs = {spare, computed, static_cast<double>(computed) / static_cast<double>(outputs_)};
  is_first_row_spare_ = is_split() && std::ranges::count(outputs, cp_rank_.index * each) == 0;

  const RoutingSpec& routing = parameters.spec().routing;
  if (options.route_counts != nullptr) input_.chosen = blank_routes(routing, each, device);
  if (options.replays_routes && !forest.routes().empty()) {
    TORCH_CHECK(std::ssize(forest.routes()) == forest.rows() * routing.width(),
                "a forest's routes are of another model");
    routes_ = forest.routes().subspan(first_row * routing.width(), rows_ * routing.width());
    std::vector<std::int32_t> padded(each * routing.width(), no_expert);
    std::ranges::copy(routes_, padded.begin());
    input_.replayed = at::tensor(padded).view({each, routing.layers, routing.top_k}).to(device);
  }

  if (is_split()) {
    sequences_ = std::make_unique<SplitSequences>(segments_, *options.cp_group);
  } else {
    sequences_ = std::make_unique<ForestSequences>(segments_);
  }
  decoder_ = std::make_unique<Decoder>(parameters, input_, *sequences_, options);
}

std::vector<std::int64_t> ForestPass::plan_handover(std::span<const std::int64_t> outputs, std::int64_t rows_each) {
  // The first is not handed over. It spares the last layer a pass without rows.
  std::vector<std::int64_t> computed{0}, senders;
  handover_.sent = handover_.received = std::vector<std::int64_t>(cp_rank_.count);
  for (std::int64_t i = 0; i < outputs_; ++i) {
    const std::int64_t from = outputs[i] / rows_each, to = i / cp_rank_.largest(outputs_);
    if (from == cp_rank_.index) {
      computed.push_back(outputs[i] % rows_each);
      ++handover_.sent[to];
    }
    if (to == cp_rank_.index) ++handover_.received[senders.emplace_back(from)];
  }
  std::vector<std::int64_t> next;
  std::exclusive_scan(handover_.received.begin(), handover_.received.end(), std::back_inserter(next), std::int64_t{0});
  for (std::int64_t& sender : senders) sender = next[sender]++;
  arrival_order_ = indices_on(parameters_.device(), senders);
  return computed;
}

at::Tensor ForestPass::forward() {
  at::Tensor hidden = decoder_->forward();
  if (const RoutingSpec& routing = parameters_.spec().routing; input_.chosen.defined()) {
    if (is_first_row_spare_ && routing.has_last_layer) input_.chosen[0][-1].fill_(no_expert);
    options_.route_counts->add(routing, routes_on_host(input_.chosen.narrow(0, 0, rows_)), routes_);
  }
  if (!is_split()) return hidden;
  const auto hand_over = [this](const Tensors& computed) {
    return all_to_all(*options_.cp_group, computed[0].slice(0, 1), handover_).index_select(0, arrival_order_);
  };
  return options_.gradients != nullptr ? handover_graph_.record(hand_over, {hidden}) : hand_over({hidden});
}

void ForestPass::finish(at::Tensor dhidden) {
  if (handover_graph_.is_recorded()) dhidden = handover_graph_.backward(dhidden).front();
  decoder_->finish(std::move(dhidden));
}

at::Tensor ForestPass::gather(const at::Tensor& own) const {
  if (!is_split()) return own;
  const at::Tensor padded = at::constant_pad_nd(own, {0, cp_rank_.largest(outputs_) - own.size(0)});
  return all_gather(*options_.cp_group, padded).flatten().narrow(0, 0, outputs_);
}

}  // namespace troupe
