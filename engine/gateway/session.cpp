#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/gateway/dialects.hpp>
#include <troupe/engine/gateway/session.hpp>
#include <troupe/io/hash.hpp>

namespace troupe {
namespace {

// An agent with a fixed number of turns can still give its score once its tokens are used up. One that would ask for
// ever is refused after this many empty replies.
constexpr std::int64_t max_empty_replies = 32;

/// Returns the reply with any beginning that the client gave it.
Json whole_reply(const Chat& chat, Json reply) {
  if (chat.continues) reply["content"] = chat.messages.back().value("content", "") + reply.value("content", "");
  return reply;
}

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

std::vector<std::vector<std::int32_t>> Session::prompts_of(Exchange& exchange) {
  const Request& request = exchange.request;
  std::vector<std::vector<std::int32_t>> prompts;
  if (request.prompts.empty()) {
    // This throws now if the reply could not be read.
    if (!request.chat.tools.is_null() && request.max_calls > 0) rules_.dialogue.format();
    auto [ids, digest] = known_.prompt_of(request.chat);
    prompts.push_back(std::move(ids));
    exchange.chat_digest = digest;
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

bool Session::join(std::int64_t id, std::uint64_t identity, bool is_retry) {
  std::shared_ptr<Exchange> earlier;
  if (const auto found = std::ranges::find(abandoned_, identity, &Exchange::identity); found != abandoned_.end()) {
    earlier = *found;
    abandoned_.erase(found);
  } else if (is_retry && by_identity_.contains(identity)) {
    earlier = by_identity_[identity];
  } else {
    return false;
  }
  by_request_[id] = earlier;
  earlier->requests.push_back(id);
  if (earlier->missing == 0) respond(*earlier, id);
  return true;
}

void Session::handle(std::int64_t id, Request request, std::uint64_t identity, bool is_retry) {
  if (join(id, identity, is_retry)) return;
  for (const auto& exchange : std::exchange(abandoned_, {})) drop(*exchange);
  if (rules_.is_run) {
    const RunConfig::Rollout& rollout = rules_.config.rollout;
    Sampling& sampling = request.sampling;
    const Task& task = episodes_.task_of(id_);
    sampling.distribution = distribution_of(rules_.config, task.temperature, task.held_out);
    sampling.ignore_eos = sampling.ignore_eos || rollout.ignore_eos;
    std::ranges::copy(rollout.stop, std::back_inserter(sampling.stop));
    // The episodes of a group would all be the same.
    request.seed.reset();
  }
  const auto exchange =
      std::make_shared<Exchange>(Exchange{.request = std::move(request), .identity = identity, .requests = {id}});
  const auto prompts = prompts_of(*exchange);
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
      wanted.exchange->is_cut_short = true;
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
  const Request& request = exchange.request;
  const std::int64_t turn = exchange.turns[wanted.index];
  const Trajectory& completion = episode_.completion_of(turn);
  budget_ -= std::ssize(completion.tokens);
  count_open_choices(-1);
  if (completion.stop == Stop::length && wanted.max_tokens != request.sampling.max_tokens) exchange.is_cut_short = true;
  Reply::Choice& choice = exchange.choices[wanted.index] = {.generated = std::move(generated)};
  if (request.prompts.empty()) {
    choice.message = read_reply(exchange, turn);
  } else if (const Json& prompt = request.prompts[wanted.index / request.choices]; prompt.is_string()) {
    known_.add(prompt.get_ref<const std::string&>(), turn);
  }
  if (--exchange.missing > 0) return;
  for (const std::int64_t id : exchange.requests) respond(exchange, id);
}

Json Session::read_reply(const Exchange& exchange, std::int64_t turn) {
  const Request& request = exchange.request;
  Json message =
      rules_.dialogue.message_of(episode_.completion_of(turn), request.max_calls > 0 ? request.chat.tools : Json());
  if (request.chat.continues)
    message["content"] =
        with_first_space(message["content"], episode_.completion_of(turn), rules_.dialogue.tokenizer());
  if (message.contains("tool_calls")) {
    auto& calls = message["tool_calls"].get_ref<Json::array_t&>();
    calls.resize(std::min(calls.size(), request.max_calls));
    // Mistral's template wants nine letters or digits. They repeat with the run, since they may go into a prompt.
    for (std::int64_t i = 0; i < std::ssize(calls); ++i)
      calls[i]["id"] = fmt::format("c{:08x}", random_bits({episode_.seed_of(turn), i}) >> 32);
  }
  known_.add(exchange.chat_digest, whole_reply(request.chat, message), turn);
  return message;
}

void Session::note_conversation(Exchange& exchange) {
  Chat chat = std::exchange(exchange.request.chat, {});
  exchange.request.prompts = {};
  const std::int64_t turn = exchange.turns.front();
  if (chat.messages.empty() || turn <= conversation_turn_ || episode_.is_dropped(turn)) return;
  conversation_turn_ = turn;
  const Json reply = whole_reply(chat, exchange.choices.front().message);
  conversation_ = std::move(chat.messages);
  (chat.continues ? conversation_.back() : conversation_.emplace_back()) = reply;
}

void Session::respond(const Exchange& exchange, std::int64_t id) {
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
  if (was_delivered && !std::exchange(exchange.is_delivered, true)) {
    has_met_limit_ = has_met_limit_ || exchange.is_cut_short;
    note_conversation(exchange);
  }
  if (exchange.is_delivered || !exchange.requests.empty()) return;
  if (!rules_.is_run) return drop(exchange);
  abandoned_.push_back(node.mapped());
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

void Session::close(const Refusal& refusal) {
  for (const auto& [id, exchange] : by_request_) {
    if (exchange->missing > 0) respond_(id, error_response(exchange->request.route, refusal));
    if (!exchange->is_delivered) abandoned_.push_back(exchange);
  }
  for (const auto& exchange : abandoned_) {
    for (const std::int64_t turn : exchange->turns) episodes_.drop(id_, turn);
  }
}

Ending Session::ending() const {
  const auto first_reply =
      std::ranges::find(conversation_, "assistant", [](const Json& message) { return message.value("role", ""); });
  return {has_met_limit_ ? Stop::length : Stop::agent, conversation_,
          static_cast<std::size_t>(first_reply - conversation_.begin())};
}

}  // namespace troupe
