#include <algorithm>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/gateway/dialects.hpp>
#include <troupe/engine/gateway/session.hpp>
#include <troupe/io/hash.hpp>

namespace troupe {
namespace {

// An agent with a fixed number of turns can still give its score once its tokens are used up. One that would ask for
// ever is refused after this many empty replies.
constexpr std::int64_t max_empty_replies = 32;

}  // namespace

Session::Session(const Rules& rules, Episodes& episodes, std::int64_t episode, AwakeClock& clock, Respond respond)
    : rules_(rules),
      episodes_(episodes),
      id_(episode),
      episode_(episodes.at(episode)),
      clock_(clock),
      respond_(std::move(respond)),
      known_(rules.dialogue, episode_),
      budget_(rules.is_run ? rules.config.rollout.max_new_tokens : INT64_MAX) {}

std::vector<std::vector<std::int32_t>> Session::prompts_of(const Request& request) {
  std::vector<std::vector<std::int32_t>> prompts;
  if (request.prompts.empty()) {
    // This throws now if the reply could not be read.
    if (!request.chat.tools.is_null() && request.max_calls > 0) rules_.dialogue.format();
    prompts.push_back(known_.prompt_of(request.chat));
  }
  for (const Json& prompt : request.prompts) {
    prompts.push_back(prompt.is_string()
                          ? known_.prompt_of(prompt.get_ref<const std::string&>(), request.add_special_tokens)
                          : prompt.get<std::vector<std::int32_t>>());
  }
  for (const std::vector<std::int32_t>& prompt : prompts) {
    require_of("prompt", !prompt.empty(), "has no tokens");
    require_of("prompt", std::ranges::max(prompt) < rules_.vocabulary,
               fmt::format("has a token beyond the model's {}", rules_.vocabulary));
    check_limits(request, prompt);
  }
  return prompts;
}

void Session::check_limits(const Request& request, const std::vector<std::int32_t>& prompt) {
  const auto refuse = [&](const Refusal& refusal) {
    has_met_limit_ = true;
    throw Refusal(refusal);
  };
  const RunConfig& config = rules_.config;
  if (std::ssize(prompt) >= rules_.context) {
    const bool is_models = rules_.context < config.agent.max_context_tokens;
    refuse(too_long(request.route, std::ssize(prompt), rules_.context,
                    is_models       ? "Shorten them"
                    : rules_.is_run ? "Shorten them, or raise agent.max_context_tokens"
                                    : "Shorten them, or raise --max-context-tokens"));
  }
  if (!rules_.is_run) return;
  if (empty_replies_ >= max_empty_replies) {
    refuse(
        {400, "",
         fmt::format("this episode has sampled its {} tokens (rollout.max_new_tokens)", config.rollout.max_new_tokens),
         "episode_length_exceeded"});
  }
  const std::int64_t others =
      open_choices_ + request.choices * std::max<std::int64_t>(1, std::ssize(request.prompts)) - 1;
  if (episode_.branches_with(prompt) + others > config.agent.max_branches) {
    refuse({400, "", fmt::format("an episode may have {} branches (agent.max_branches)", config.agent.max_branches),
            "too_many_branches"});
  }
}

void Session::handle(std::int64_t id, Request request, std::uint64_t identity, bool is_retry) {
  if (const auto earlier = by_identity_.find(identity); is_retry && earlier != by_identity_.end()) {
    Exchange& exchange = *(by_request_[id] = earlier->second);
    exchange.requests.push_back(id);
    if (exchange.missing == 0) respond(exchange, id);
    return;
  }
  const auto prompts = prompts_of(request);
  if (rules_.is_run) {
    const RunConfig::Rollout& rollout = rules_.config.rollout;
    Sampling& sampling = request.sampling;
    std::tie(sampling.temperature, sampling.top_k, sampling.top_p) =
        std::tie(episodes_.task_of(id_).temperature, rollout.top_k, rollout.top_p);
    sampling.ignore_eos = sampling.ignore_eos || rollout.ignore_eos;
    std::ranges::copy(rollout.stop, std::back_inserter(sampling.stop));
    // The episodes of a group would all be the same.
    request.seed.reset();
  }
  const auto exchange = std::make_shared<Exchange>(Exchange{std::move(request), identity, {}, {id}});
  by_identity_[identity] = by_request_[id] = exchange;
  const std::int64_t limit = exchange->request.sampling.max_tokens;
  for (const std::vector<std::int32_t>& prompt : prompts) {
    const std::int64_t room = rules_.context - std::ssize(prompt);
    for (std::int64_t i = 0; i < exchange->request.choices; ++i) {
      unasked_.push_back({exchange, exchange->turns.size(), limit > 0 ? std::min(limit, room) : room});
      exchange->turns.push_back(episode_.begin_turn(prompt));
    }
  }
  exchange->choices.resize(exchange->missing = exchange->turns.size());
  count_open_choices(std::ssize(exchange->turns));
  ask_wanted();
}

void Session::ask_wanted() {
  // A choice waits rather than get a limit that depends on how fast the earlier ones end.
  while (!unasked_.empty() && (set_aside_ == 0 || unasked_.front().max_tokens <= budget_ - set_aside_)) {
    Wanted wanted = std::move(unasked_.front());
    unasked_.pop_front();
    const Request& request = wanted.exchange->request;
    const std::int64_t turn = wanted.exchange->turns[wanted.index];
    Sampling sampling = request.sampling;
    sampling.max_tokens = wanted.max_tokens = std::min(wanted.max_tokens, budget_);
    if (sampling.max_tokens == 0) {
      ++empty_replies_;
      has_met_limit_ = true;
      episode_.drop(turn);
      complete(wanted, {});
      continue;
    }
    set_aside_ += wanted.max_tokens;
    std::optional<std::int64_t> seed;
    if (request.seed) seed = random_bits({*request.seed, static_cast<std::int64_t>(wanted.index)});
    asked_.emplace(turn, std::move(wanted));
    const auto done = [this, turn](Generated generated) {
      const Wanted answered = std::move(asked_.extract(turn).mapped());
      set_aside_ -= answered.max_tokens;
      complete(answered, std::move(generated));
      ask_wanted();
    };
    episodes_.ask(id_, turn, std::move(sampling), done, seed);
  }
}

void Session::complete(const Wanted& wanted, Generated generated) {
  Exchange& exchange = *wanted.exchange;
  Request& request = exchange.request;
  const std::int64_t turn = exchange.turns[wanted.index];
  const Trajectory& completion = episode_.completion_of(turn);
  budget_ -= std::ssize(completion.tokens);
  count_open_choices(-1);
  if (completion.stop == Stop::length && wanted.max_tokens != request.sampling.max_tokens) has_met_limit_ = true;
  Reply::Choice& choice = exchange.choices[wanted.index] = {.generated = std::move(generated)};
  if (request.prompts.empty()) {
    choice.message = rules_.dialogue.message_of(completion, request.max_calls > 0 ? request.chat.tools : Json());
    if (choice.message.contains("tool_calls")) {
      auto& calls = choice.message["tool_calls"].get_ref<Json::array_t&>();
      calls.resize(std::min(calls.size(), request.max_calls));
      // Mistral's template wants nine letters or digits. They repeat with the run, since they may go into a prompt.
      for (std::int64_t i = 0; i < std::ssize(calls); ++i)
        calls[i]["id"] = fmt::format("c{:08x}", random_bits({episode_.seed_of(turn), i}) >> 32);
    }
    known_.add(request.chat, choice.message, turn);
    if (wanted.index == 0 && turn > conversation_turn_ && !completion.tokens.empty()) {
      conversation_turn_ = turn;
      (conversation_ = request.chat.messages).push_back(choice.message);
    }
  } else if (const Json& prompt = request.prompts[wanted.index / request.choices]; prompt.is_string()) {
    known_.add(prompt.get_ref<const std::string&>(), turn);
  }
  if (--exchange.missing > 0) return;
  request.chat = {};
  request.prompts = {};
  for (const std::int64_t id : exchange.requests) respond(exchange, id);
}

void Session::respond(const Exchange& exchange, std::int64_t id) const {
  Reply reply{fmt::format("{:016x}", random_bits({id_, exchange.turns.front()})), rules_.config.model.path,
              exchange.choices};
  for (std::size_t i = 0; i < exchange.turns.size(); ++i) {
    reply.choices[i].prompt = episode_.prompt_of(exchange.turns[i]);
    Trajectory& completion = reply.choices[i].generated.completion = episode_.completion_of(exchange.turns[i]);
    if (completion.tokens.empty()) completion.stop = Stop::length;
  }
  const Request& request = exchange.request;
  respond_(id, is_anthropic(request.route) ? anthropic_response(request, reply)
                                           : openai_response(request, reply, rules_.dialogue.tokenizer()));
}

void Session::finished(std::int64_t id, bool was_delivered) {
  const auto node = by_request_.extract(id);
  if (node.empty()) return;
  Exchange& exchange = *node.mapped();
  std::erase(exchange.requests, id);
  exchange.is_delivered = exchange.is_delivered || was_delivered;
  if (!exchange.is_delivered && exchange.requests.empty()) drop(exchange);
}

void Session::drop(Exchange& exchange) {
  if (const auto latest = by_identity_.find(exchange.identity);
      latest != by_identity_.end() && latest->second.get() == &exchange)
    by_identity_.erase(latest);
  std::erase_if(unasked_, [&](const Wanted& wanted) { return wanted.exchange.get() == &exchange; });
  count_open_choices(-static_cast<std::int64_t>(exchange.missing));
  for (const std::int64_t turn : exchange.turns) {
    if (const auto open = asked_.extract(turn)) set_aside_ -= open.mapped().max_tokens;
    budget_ += std::ssize(episode_.completion_of(turn).tokens);
    episodes_.drop(id_, turn);
  }
  ask_wanted();
}

void Session::count_open_choices(std::int64_t change) {
  seconds_away_ = seconds_away();
  away_since_ = clock_.seconds();
  open_choices_ += change;
}

std::vector<std::int64_t> Session::close() {
  std::vector<std::int64_t> ids;
  for (const auto& [id, exchange] : by_request_) {
    if (exchange->missing == 0) continue;
    ids.push_back(id);
    for (const std::int64_t turn : exchange->turns) episodes_.drop(id_, turn);
  }
  return ids;
}

Ending Session::ending() const {
  const auto first_reply =
      std::ranges::find(conversation_, "assistant", [](const Json& message) { return message.value("role", ""); });
  return {has_met_limit_ ? Stop::length : Stop::agent, conversation_,
          static_cast<std::size_t>(first_reply - conversation_.begin())};
}

}  // namespace troupe
