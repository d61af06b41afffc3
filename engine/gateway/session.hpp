#pragma once

#include <deque>
#include <memory>

#include <troupe/engine/episodes/episodes.hpp>
#include <troupe/engine/gateway/known_replies.hpp>
#include <troupe/engine/gateway/request.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/net/http_server.hpp>

namespace troupe {

struct RunConfig;

/// Answers the requests that come with one key, as turns of one episode. Each reply that has reached its client is
/// trained once.
class Session {
 public:
  /// What all sessions of a gateway go by. Its parts must outlive them.
  struct Rules {
    const Dialogue& dialogue;
    const RunConfig& config;
    std::int64_t context, vocabulary;
    /// In a run, the run's settings decide how tokens are drawn, and an episode has limits. Otherwise each request
    /// does.
    bool is_run = true;
  };

  using Respond = std::function<void(std::int64_t request, HttpServer::Response)>;

  Session(const Rules& rules, Episodes& episodes, std::int64_t episode, AwakeClock& clock, Respond respond);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() = default;

  /// `identity` is equal for requests that ask the same. It takes the place of such a request whose client has hung
  /// up. Otherwise one that `is_retry` gets the reply of the latest such request, and any other is sampled anew. Throws
  /// InputError, and then has changed nothing that is trained.
  void handle(std::int64_t id, Request request, std::uint64_t identity, bool is_retry);
  /// A reply that no client has got is dropped. In a run it is kept for a retry until another request comes.
  void finished(std::int64_t id, bool was_delivered);
  std::int64_t count_tokens(const Chat& chat) const { return std::ssize(known_.prompt_of(chat).ids); }

  /// Drops each reply whose delivery finished() has not reported, and refuses the requests that still wait.
  void close(const Refusal& refusal);
  bool is_waiting() const { return open_choices_ > 0; }
  /// Returns for how long it has been open without a request that waits for the model.
  double seconds_away() const { return seconds_away_ + (is_waiting() ? 0 : clock_.seconds() - away_since_); }
  /// Whether a limit of the run has cut a delivered reply short or refused a request.
  bool has_met_limit() const { return has_met_limit_; }
  /// Returns the episode's stop, and its conversation up to the last reply that was delivered.
  Ending ending() const;

 private:
  /// A request, and any retries of it.
  struct Exchange {
    /// Its chat and its prompts are given up once its reply is delivered.
    Request request;
    std::uint64_t identity = 0, chat_digest = 0;
    std::vector<std::int64_t> turns, requests;
    /// Each has its message and its alternatives. Its tokens are in the Episode.
    std::vector<Reply::Choice> choices;
    std::size_t missing = 0;
    /// Whether a limit of the run has ended one of its choices.
    bool is_cut_short = false;
    bool is_delivered = false;
  };
  /// A choice that has not come yet. While its call is open, `max_tokens` of the episode's budget are set aside for it.
  struct Wanted {
    std::shared_ptr<Exchange> exchange;
    std::size_t index;
    std::int64_t max_tokens;
  };

  /// Returns whether the request has joined an earlier one.
  bool join(std::int64_t id, std::uint64_t identity, bool is_retry);
  std::vector<std::vector<std::int32_t>> prompts_of(Exchange& exchange);
  void check_limits(const Request& request, const std::vector<std::int32_t>& prompt);
  /// Asks for choices in the order in which they were wanted, as long as the budget is sure to cover them.
  void ask_wanted();
  void complete(const Wanted& wanted, Generated generated);
  /// Returns the message for the client, and remembers it.
  Json read_reply(const Exchange& exchange, std::int64_t turn);
  void respond(const Exchange& exchange, std::int64_t id);
  void note_conversation(Exchange& exchange);
  void drop(Exchange& exchange);
  void count_open_choices(std::int64_t change);

  const Rules& rules_;
  Episodes& episodes_;
  std::int64_t id_;
  Episode& episode_;
  AwakeClock& clock_;
  double seconds_away_ = 0, away_since_ = clock_.seconds();
  Respond respond_;
  KnownReplies known_;
  std::map<std::uint64_t, std::shared_ptr<Exchange>> by_identity_;
  std::map<std::int64_t, std::shared_ptr<Exchange>> by_request_;
  std::vector<std::shared_ptr<Exchange>> abandoned_;
  std::deque<Wanted> unasked_;
  /// The key is the choice's turn.
  std::map<std::int64_t, Wanted> asked_;
  /// The budget is what the episode may still sample.
  std::int64_t budget_, set_aside_ = 0, open_choices_ = 0, empty_replies_ = 0;
  bool has_met_limit_ = false;
  Json conversation_ = Json::array();
  std::int64_t conversation_turn_ = -1;
};

}  // namespace troupe
