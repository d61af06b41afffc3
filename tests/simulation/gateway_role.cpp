#include "roles.hpp"
#include <troupe/io/hash.hpp>

namespace troupe::simulation {

GatewayRole::GatewayRole(Head& head)
    : Actor(head.process),
      head_(head),
      episodes_(head.run.scenario.episodes_at_once, head.run.config.run.seed,
                [this](std::int64_t rank, const auto& order) {
                  SamplerRole& sampler = *samplers_.at(rank);
                  head_.run.world.send(head_, sampler, [&sampler, order] {
                    std::visit([&](const auto& content) { sampler.handle(content); }, order);
                  });
                }) {}

void GatewayRole::assign(const Assignment& assignment, SamplerRole& sampler) {
  samplers_[assignment.sampler] = &sampler;
  episodes_.assign(assignment);
  advance();
}

void GatewayRole::handle(std::variant<Cancel, Hosting, Generated> message) {
  if (const auto* cancel = std::get_if<Cancel>(&message)) episodes_.cancel(*cancel);
  if (const auto* hosting = std::get_if<Hosting>(&message)) episodes_.receive(*hosting);
  if (auto* answer = std::get_if<Generated>(&message)) episodes_.receive(std::move(*answer));
  advance();
}

void GatewayRole::advance() {
  while (const auto episode = episodes_.start_next()) play(*episode, {1, 2});
  for (Group& group : episodes_.take_finished())
    head_.run.world.post(head_, head_, [this, played = std::move(group)] { head_.handle(played); });
}

void GatewayRole::play(std::int64_t episode, std::vector<std::int32_t> prompt) {
  const std::int64_t turn = episodes_.at(episode).begin_turn(prompt);
  episodes_.ask(episode, turn, {.max_tokens = 2}, [=, this](const Generated& /*answer*/) {
    head_.run.world.timer(head_, head_.run.scenario.call_seconds, [=, this] {
      std::vector<std::int32_t> ids = episodes_.at(episode).ids_of(turn);
      const double choice = random_uniform({ids.back()});
      if (turn == 2 || choice < 0.3) {
        episodes_.end(episode, {});
        return advance();
      }
      if (choice < 0.6) ids = prompt;
      ids.push_back(3);
      play(episode, ids);
    });
  });
}

}  // namespace troupe::simulation
