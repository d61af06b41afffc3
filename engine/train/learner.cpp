#include <algorithm>

#include <troupe/engine/train/learner.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>

namespace troupe {

Recompute recompute_of(const RunConfig::Trainer& settings, bool is_cpu) {
  const auto has = [&](std::string_view entry) { return lists(settings.activation_checkpointing, entry); };
  return {has("attention"), has("mlp"), has("norms") || is_cpu, has("layer")};
}

PassOptions forward_pass(ShardedModel& model, const RankGroups& groups, const LayerHook& between_layers) {
  return {.between_layers = between_layers,
          .enter = [&model](std::size_t stage, bool backward) { model.enter(stage, backward); },
          .leave = [&model](std::size_t stage, bool /*backward*/) { model.leave(stage); },
          .tp_group = groups.tp_group.get(),
          .ep_group = groups.ep_group.get(),
          .cp_group = groups.cp_group.get()};
}

Learner::Learner(const ModelSpec& spec, const RunConfig& config, const RankGroups& groups, std::int64_t updates,
                 at::Device device, const std::string& prefix)
    : spec_(spec),
      config_(config),
      groups_(groups),
      mesh_(config.trainer, groups.rank),
      device_(device),
      prefix_(prefix),
      model_(spec, config, mesh_, groups, device, prefix),
      optimizer_(spec, config, mesh_.share(), updates, device, prefix) {
  // The samplers are at work now. In the first pass, the cores that they have left would wait for this.
  if (!model_.is_offloaded()) gradients();
}

std::vector<Weights*> Learner::state() {
  std::vector<Weights*> all;
  if (remembered_updates_) {
    for (Weights& copy : remembered_) all.push_back(&copy);
    return all;
  }
  all.push_back(&model_.stored());
  for (Weights& moment : optimizer_.moments()) all.push_back(&moment);
  return all;
}

void Learner::remember() {
  if (remembered_updates_) return;
  std::vector<std::string> prefixes = moment_prefixes(config_.trainer);
  prefixes.emplace(prefixes.begin());
  const std::vector<Weights*> current = state();
  for (std::size_t i = 0; i < current.size(); ++i) {
    if (i == remembered_.size()) {
      remembered_.emplace_back(spec_, WeightOptions{.subset = Subset::trained,
                                                    .share = mesh_.share(),
                                                    .prefix = prefix_ + prefixes[i],
                                                    .device = device_,
                                                    .offload = offload_folder(config_)});
    }
    remembered_[i].copy_from(*current[i]);
  }
  remembered_updates_ = optimizer_.updates();
}

void Learner::check_weights(std::int64_t version) {
  // This is the largest number of half precision. No working model comes near it, and a diverged one need not reach
  // infinity.
  constexpr double max_rms = 65504;
  const Weights& stored = *state().front();
  for (std::size_t i = 0; i < stored.tensors().size(); ++i) {
    if (stored.spec().parameters[i].frozen) continue;
    double squares = 0;
    std::int64_t count = 0;
    for (at::Tensor values; (values = stored.fetch(i, count)).numel() > 0; count += values.numel())
      squares += sum_of_squares(values);
    if (squares <= max_rms * max_rms * static_cast<double>(count)) continue;
    throw Error("the weights have overflowed by step {}, and are not saved. Lower the learning rate", version);
  }
}

void Learner::offload() {
  gradients_.reset();
  model_.offload();
}

Gradients& Learner::gradients() {
  if (!gradients_) gradients_ = gradients_for(model_.whole().spec(), config_.trainer, groups_, device_);
  return *gradients_;
}

PassOptions Learner::training_pass(const LayerHook& between_layers, bool is_last) {
  return {.between_layers = between_layers,
          .enter =
              [this](std::size_t stage, bool backward) {
                model_.enter(stage, backward);
                if (backward) gradients_->enter(stage);
              },
          .leave =
              [this, is_last](std::size_t stage, bool backward) {
                model_.leave(stage);
                if (backward) gradients_->leave(stage, is_last);
              },
          .tp_group = groups_.tp_group.get(),
          .gradients = &gradients().whole(),
          .recompute = recompute_of(config_.trainer, device_.is_cpu()),
          .ep_group = groups_.ep_group.get(),
          .cp_group = groups_.cp_group.get()};
}

void Learner::sum_gradients() {
  gradients().finish_sum();
  Collectives* tp_group = groups_.tp_group.get();
  if (tp_group == nullptr) return;
  Collectives::Ticket last = 0;
  tp_group->start_together([&] {
    for (std::size_t i = 0; i < gradients_->own().size(); ++i) {
      const at::Tensor& term = gradients_->own()[i];
      if (!term.defined() || model_.whole().spec().parameters[i].is_split()) continue;
      last = tp_group->start_sum(values_of(term), std::make_shared<at::Tensor>(term));
    }
  });
  tp_group->wait(last);
}

double Learner::own_squares() {
  Tensors counted;
  for (std::size_t i = 0; i < gradients().own().size(); ++i) {
    const at::Tensor& gradient = gradients().own()[i];
    const ParameterSpec& parameter = spec_.parameters[i];
    const bool is_first_replica = (parameter.experts > 0 ? mesh_.expert_replica : mesh_.replica).index == 0;
    if (gradient.defined() && (mesh_.tp_rank.index == 0 || parameter.is_split()) &&
        (is_first_replica || mesh_.shards_state()))
      counted.push_back(gradient);
  }
  return sum_of_squares(counted);
}

void Learner::update(double rate, double norm, double divisor) {
  const double limit = config_.trainer.max_grad_norm;
  const double clip = limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
  optimizer_.update(model_.own(), gradients().own(), rate, clip / divisor);
  model_.changed();
}

void Learner::clear_gradients() {
  for (const at::Tensor& gradient : gradients().own()) {
    if (gradient.defined()) gradient.zero_();
  }
}

}  // namespace troupe
