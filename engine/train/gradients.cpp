#include <array>

#include <troupe/engine/train/gradients.hpp>

namespace troupe {
namespace {

/// Two kinds of gradients, of which each parameter has at most one.
class JoinedGradients final : public Gradients {
 public:
  explicit JoinedGradients(std::array<std::unique_ptr<Gradients>, 2> parts) : parts_(std::move(parts)) {
    join(own_, &Gradients::own);
    join(whole_, &Gradients::whole);
  }

  void enter(std::size_t stage) override {
    for (const auto& part : parts_) part->enter(stage);
    join(whole_, &Gradients::whole);
  }

  void leave(std::size_t stage, bool last) override {
    for (const auto& part : parts_) part->leave(stage, last);
    join(whole_, &Gradients::whole);
  }

  void finish_sum() override {
    for (const auto& part : parts_) part->finish_sum();
  }

 private:
  void join(GradientSums& all, const GradientSums& (Gradients::*of)() const) const {
    const GradientSums &first = (*parts_[0].*of)(), &second = (*parts_[1].*of)();
    all.resize(first.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = first[i].defined() ? first[i] : second[i];
  }

  std::array<std::unique_ptr<Gradients>, 2> parts_;
};

}  // namespace

std::unique_ptr<Gradients> gradients_for(const ModelSpec& share, const RunConfig::Trainer& settings,
                                         const RankGroups& groups, at::Device device) {
  const Mesh mesh(settings, groups.rank);
  const auto summed_over = [&](const ModelSpec& spec, Cut place, Collectives* replicas) {
    return mesh.shards_state() && replicas != nullptr ? sharded_gradients(spec, place, *replicas, device)
                                                      : bucketed_gradients(spec, settings, replicas, device);
  };
  if (!groups.ep_group) return summed_over(share, mesh.replica, groups.replicas.get());
  ModelSpec dense = share, experts = share;
  for (std::size_t i = 0; i < share.parameters.size(); ++i)
    (share.parameters[i].experts > 0 ? dense : experts).parameters[i].frozen = true;
  return std::make_unique<JoinedGradients>(
      std::array{summed_over(dense, mesh.replica, groups.replicas.get()),
                 summed_over(experts, mesh.expert_replica, groups.expert_replicas.get())});
}

}  // namespace troupe
