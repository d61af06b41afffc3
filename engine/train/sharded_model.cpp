#include <ATen/ops/empty.h>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/train/sharded_model.hpp>

namespace troupe {

ShardedModel::ShardedModel(const ModelSpec& spec, const RunConfig& config, const Mesh& mesh, const RankGroups& groups,
                           at::Device device, std::string prefix)
    : spec_(spec),
      stages_(spec.stages()),
      groups_(groups),
      keeps_whole_(!mesh.shards_all()),
      type_(trainer_type(config)),
      options_{.share = mesh.share(), .prefix = std::move(prefix), .frozen_type = type_, .device = device} {
  WeightOptions parked = options_;
  parked.offload = offload_folder(config, config.trainer.offload, "parameters");
  if (parked.offload) {
    parked_ = std::make_unique<Weights>(spec, parked);
  } else {
    onload();
  }
}

ShardedModel::Resident::Resident(const ShardedModel& model)
    : whole(share_of(model.spec_, model.options_.share.tp_rank, model.options_.share.ep_rank), model.options_.device),
      buffers(whole.tensors().size()),
      tickets(buffers.size()),
      own(model.make_share(whole.spec(), buffers)) {}

Weights ShardedModel::make_share(const ModelSpec& spec, std::vector<at::Tensor>& buffers) const {
  Parameters inside(spec);
  for (std::size_t i = 0; keeps_whole_ && type_ == at::kFloat && i < buffers.size(); ++i) {
    const ParameterSpec& parameter = spec.parameters[i];
    if (options_.share.rows_of(parameter).count == 1) continue;
    buffers[i] = make_buffer(parameter);
    inside.set(i, own_rows(parameter, buffers[i]));
  }
  WeightOptions options = options_;
  options.given = &inside;
  return Weights(spec_, options);
}

at::Tensor ShardedModel::make_buffer(const ParameterSpec& parameter) const {
  return at::empty(padded_shape(parameter, options_.share.rows_of(parameter)),
                   at::dtype(type_of(parameter)).device(options_.device));
}

at::Tensor ShardedModel::own_rows(const ParameterSpec& parameter, const at::Tensor& buffer) const {
  const Cut rows = options_.share.rows_of(parameter);
  return buffer.narrow(0, rows.first(parameter.rows()), rows.length(parameter.rows()));
}

void ShardedModel::onload() {
  ensure(is_offloaded(), "a model is onloaded once");
  resident_ = std::make_unique<Resident>(*this);
  if (parked_) own().copy_from(*parked_);
}

void ShardedModel::offload() {
  ensure(parked_ && resident_, "a model that is offloaded has a place to go");
  parked_->copy_from(own(), Subset::trained);
  resident_.reset();
}

void ShardedModel::changed() {
  for (std::size_t i = 0; i < spec_.parameters.size(); ++i) {
    if (!spec_.parameters[i].frozen) release(i);
  }
}

void ShardedModel::start_gather(int parameter) {
  auto& [whole, buffers, tickets, own] = *resident_;
  if (tickets[parameter]) return;
  const ParameterSpec& spec = whole.spec().parameters[parameter];
  const at::Tensor& share = own.tensors()[parameter];
  if (options_.share.rows_of(spec).count == 1) {
    whole.set(parameter, share.to(type_of(spec)));
    tickets[parameter] = 0;
    return;
  }
  at::Tensor& buffer = buffers[parameter];
  if (!buffer.defined()) own_rows(spec, buffer = make_buffer(spec)).copy_(share);
  whole.set(parameter, buffer.narrow(0, 0, spec.rows()));
  tickets[parameter] = groups_.replicas_of(spec)->start_gather(
      {static_cast<std::byte*>(buffer.data_ptr()), buffer.nbytes()}, std::make_shared<at::Tensor>(buffer));
}

void ShardedModel::start_gathers(std::size_t stage) {
  const auto together = [](Collectives* group, const std::function<void()>& starts) {
    group != nullptr ? group->start_together(starts) : starts();
  };
  together(groups_.replicas.get(), [&] {
    together(groups_.expert_replicas.get(), [&] {
      for (const int parameter : stages_[stage]) start_gather(parameter);
    });
  });
}

void ShardedModel::release(std::size_t parameter) {
  auto& [whole, buffers, tickets, own] = *resident_;
  tickets[parameter].reset();
  whole.set(parameter, {});
  if (!keeps_whole_ || type_ != at::kFloat) buffers[parameter].reset();
}

void ShardedModel::enter(std::size_t stage, bool backward) {
  // The gradient of a lookup does not depend on the table.
  if (backward && stage == 0) return;
  start_gathers(stage);
  if (const std::size_t next = backward ? stage - 1 : stage + 1; next > 0 && next < stages_.size()) start_gathers(next);
  for (const int parameter : stages_[stage]) {
    if (const Collectives::Ticket ticket = resident_->tickets[parameter].value_or(0); ticket > 0)
      groups_.replicas_of(spec_.parameters[parameter])->wait(ticket);
  }
}

void ShardedModel::leave(std::size_t stage) {
  if (keeps_whole_) return;
  for (const int parameter : stages_[stage]) release(parameter);
}

}  // namespace troupe
