#include <algorithm>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <ranges>
#include <thread>

#include <sys/eventfd.h>

#include <troupe/io/calls/output.hpp>
#include <troupe/io/calls/process_pool.hpp>
#include <troupe/io/calls/process_tree.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/subprocess.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {

struct ProcessPool::Session {
  bool alone = false;
  std::optional<std::size_t> slot;
  /// This is the `life` of the session's slot at the first call.
  std::optional<std::int64_t> life;
};

namespace {

using Kind = CallResult::Kind;

constexpr int tick_milliseconds = 50;
// A call that has waited this long starts another process. So a quick program needs only one.
constexpr double patience_seconds = 0.05;
// A process with several calls keeps their deadlines itself, and has this long to say so.
constexpr double grace_seconds = 1;
constexpr double farewell_seconds = 1;

constexpr std::int64_t greeting_id = 0;

struct Task {
  Call call;
  std::shared_ptr<ProcessPool::Session> session;
  /// This is when the call was queued, and later when it was sent.
  double since = 0;
  /// Whether the call has shared a process that was lost. It can be blamed only if it runs on its own.
  bool alone = false;
  /// The stop token is set for an attempt().
  std::optional<std::stop_token> abandon;
  std::int64_t losses = 0, errors = 0;
  std::string first_loss;

  bool is_abandoned() const { return abandon && abandon->stop_requested(); }
};

struct Slot {
  std::unique_ptr<ProcessTree> process;
  /// This counts the processes that the slot has lost.
  std::int64_t life = 0;
  bool ready = false, used = false;
  /// The process may still be at work on an abandoned call, and is replaced once it has answered the others.
  bool retires = false;
  double started = 0;
  std::optional<double> stopped_since;
  std::map<std::int64_t, Task> sent;
  /// These are the calls of the slot's sessions that have yet to start.
  std::deque<Task> waiting;
  LastOutput last_output;
};

std::string line_of(std::int64_t id, double seconds, std::string_view object) {
  const std::string_view members = trim(trim(object).substr(1));
  std::string line =
      fmt::format(R"({{"id":{},"timeout_seconds":{}{}{})", id, seconds, members == "}" ? "" : ",", members);
  // In JSON line breaks can only be white space.
  std::ranges::replace_if(line, [](char letter) { return letter == '\n' || letter == '\r'; }, ' ');
  return line + '\n';
}

CallResult result_of(Json answer, double seconds) {
  if (std::string error = error_in(answer); !error.empty()) return {Kind::failed, {}, std::move(error)};
  if (answer.value("timed_out", Json()) == true)
    return {Kind::timed_out, {}, fmt::format("no answer in {} s", seconds)};
  return {Kind::answered, std::move(answer)};
}

}  // namespace

/// The pool's loop. All methods but submit() run on its own thread, which the processes cannot outlive.
class ProcessPool::Loop {
 public:
  explicit Loop(Options options)
      : options_(std::move(options)), slots_(options_.processes), bell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!bell_) throw Error("cannot open a descriptor: {}", last_error());
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }

  void submit(Task task) {
    const std::scoped_lock lock(mutex_);
    submitted_.push_back(std::move(task));
    if (submitted_.size() == 1) ::eventfd_write(bell_.get(), 1);
  }

 private:
  void run(const std::stop_token& stop) {
    const std::stop_callback ring(stop, [this] { ::eventfd_write(bell_.get(), 1); });
    for (start(slots_.front()); !stop.stop_requested(); wait()) {
      now_ = clock_.seconds();
      take_submitted();
      const bool ticks = now_ >= next_tick_;
      if (ticks) next_tick_ = now_ + tick_milliseconds / 1e3;
      for (Slot& slot : slots_) {
        if (slot.process) exchange_lines(slot);
        if (slot.process && ticks) inspect(slot);
      }
      dispatch();
      if (!broken_.empty()) fail_all();
    }
    shut_down();
  }

  void wait() {
    std::vector<pollfd> descriptors{{bell_.get(), POLLIN}};
    for (const Slot& slot : slots_) {
      if (slot.process) slot.process->watch(descriptors);
    }
    ::poll(descriptors.data(), descriptors.size(), tick_milliseconds);
    eventfd_t rings = 0;
    ::eventfd_read(bell_.get(), &rings);
  }

  void take_submitted() {
    const std::scoped_lock lock(mutex_);
    for (Task& task : std::exchange(submitted_, {})) {
      task.since = now_;
      Session* const session = task.session.get();
      if (session == nullptr) {
        waiting_.push_back(std::move(task));
        continue;
      }
      task.alone = session->alone;
      if (!session->slot) session->slot = sessions_++ % slots_.size();
      slots_[*session->slot].waiting.push_back(std::move(task));
    }
  }

  void notify(const Slot& slot, const char* name, std::string text) const {
    if (!options_.notify) return;
    options_.notify({name, &slot - slots_.data(), slot.process ? slot.process->pid() : 0, std::move(text)});
  }

  void start(Slot& slot) {
    if (!broken_.empty()) return;
    try {
      broken_ = first_change(options_.unchanged);
      if (!broken_.empty()) return;
      slot.process = std::make_unique<ProcessTree>(options_.command);
    } catch (const std::exception& error) {
      return note_failed_start(error.what());
    }
    slot.started = now_;
    if (slot.life > 0) notify(slot, "restart", "a new process takes its place");
    if (options_.greeting.empty()) return welcome(slot);
    slot.process->send(line_of(greeting_id, options_.start_seconds, options_.greeting));
  }

  void welcome(Slot& slot) {
    slot.ready = true;
    failed_starts_ = 0;
    grown_at_ = now_;
    notify(slot, "joined", fmt::format("pid {}", slot.process->pid()));
  }

  void note_failed_start(std::string why) {
    if (failed_starts_++ == 0) first_failed_start_ = std::move(why);
    if (failed_starts_ > options_.retries) broken_ = first_failed_start_;
  }

  void exchange_lines(Slot& slot) {
    slot.process->flush();
    for (const std::string& line : slot.process->read_errors()) take_output(slot, line);
    for (const std::string& line : slot.process->read_output()) {
      if (!take_answer(slot, line)) take_output(slot, line);
    }
  }

  bool take_answer(Slot& slot, std::string_view line) {
    std::optional<Json> answer = trim(line).starts_with('{') ? parse_answer(line) : std::nullopt;
    if (!answer || !answer->value("id", Json()).is_number()) return false;
    const double number = answer->at("id");
    if (number < 0 || number >= static_cast<double>(next_id_)) return false;
    const auto id = static_cast<std::int64_t>(number);
    answer->erase("id");
    if (id == greeting_id && !slot.ready) {
      const CallResult result = result_of(std::move(*answer), options_.start_seconds);
      if (result.kind == Kind::answered) {
        welcome(slot);
      } else {
        broken_ = result.problem.empty() ? "it refused to start" : result.problem;
      }
      return true;
    }
    auto sent = slot.sent.extract(id);
    if (sent.empty()) return slot.retires;
    const Call& call = sent.mapped().call;
    CallResult result = result_of(std::move(*answer), call.seconds);
    if (result.kind == Kind::timed_out) notify(slot, "timeout", result.problem);
    if (Task& task = sent.mapped();
        result.kind == Kind::failed && options_.retries_errors && task.errors < options_.retries) {
      notify(slot, "retry", excerpt(result.problem.substr(result.problem.rfind('\n') + 1)));
      const double again_at = now_ + pause_before_retry(++task.errors);
      paused_.emplace(again_at, std::move(task));
      return true;
    }
    call.done(std::move(result));
    return true;
  }

  void take_output(Slot& slot, std::string_view line) {
    if (auto text = ration_.pass(slot.last_output.add(line), now_)) notify(slot, "output", std::move(*text));
  }

  /// Replaces a process that has died, is frozen or has passed a deadline.
  void inspect(Slot& slot) {
    if (const auto status = slot.process->status()) {
      // The first pass reads what the process wrote last, and the second reads the end of its output.
      for (int i = 0; i < 2; ++i) exchange_lines(slot);
      return replace(slot, describe_status(*status));
    }
    if (std::erase_if(slot.sent, [](const auto& sent) { return sent.second.is_abandoned(); }) > 0) slot.retires = true;
    if (slot.retires && slot.sent.empty()) return replace(slot, "had a call that was given up");
    slot.stopped_since = slot.process->is_stopped() ? std::optional(slot.stopped_since.value_or(now_)) : std::nullopt;
    const double grace = options_.calls_per_process > 1 ? grace_seconds : 0;
    const auto late = std::ranges::find_if(
        slot.sent, [&](const auto& sent) { return now_ - sent.second.since > sent.second.call.seconds + grace; });
    if (slot.stopped_since) {
      if (late != slot.sent.end() || now_ - *slot.stopped_since > options_.frozen_seconds) replace(slot, "was frozen");
    } else if (!slot.ready && now_ - slot.started > options_.start_seconds) {
      replace(slot, fmt::format("was not ready after {} s", options_.start_seconds));
    } else if (late != slot.sent.end()) {
      const std::string problem = fmt::format("no answer in {} s", late->second.call.seconds);
      const bool shared = slot.sent.size() > 1;
      if (!shared || late->second.session) {
        notify(slot, "timeout", problem);
        slot.sent.extract(late).mapped().call.done({Kind::timed_out, {}, slot.last_output.explain(problem)});
      }
      replace(slot, "gave " + problem, shared);
    }
  }

  void replace(Slot& slot, const std::string& what, bool shared = false) {
    notify(slot, "lost", "its process " + what);
    const std::string why = slot.last_output.explain("its process " + what);
    Slot old = std::exchange(slot, {.life = slot.life + 1});
    old.process.reset();
    slot.waiting = std::move(old.waiting);
    if (!old.ready) note_failed_start(why);
    shared = shared || old.sent.size() > 1;
    for (auto& [id, task] : std::views::reverse(old.sent)) {
      if (task.first_loss.empty()) task.first_loss = why;
      task.alone = task.alone || shared;
      if (task.session || task.abandon) {
        task.call.done({Kind::lost, {}, why, shared});
      } else if (!shared && ++task.losses > options_.retries) {
        const std::string tries = task.losses > 1 ? fmt::format("{} tries failed. At the first, ", task.losses) : "";
        task.call.done({Kind::lost, {}, tries + task.first_loss});
      } else {
        waiting_.push_front(std::move(task));
      }
    }
    // Otherwise a program that ends at once would be started over and over for nothing.
    if (old.used) start(slot);
  }

  bool has_room(const Slot& slot, const Task& task) const {
    if (!slot.ready || slot.stopped_since || slot.retires) return false;
    if (slot.sent.empty()) return true;
    return std::ssize(slot.sent) < options_.calls_per_process && !task.alone && !slot.sent.begin()->second.alone;
  }

  void send_first(std::deque<Task>& queue, Slot& slot) {
    Task task = std::move(queue.front());
    queue.pop_front();
    if (Session* const session = task.session.get()) {
      if (session->life.value_or(slot.life) != slot.life) {
        return task.call.done({Kind::lost, {}, "the process that had its earlier calls is gone", true});
      }
      session->life = slot.life;
    }
    slot.process->send(line_of(next_id_, task.call.seconds, task.call.request()));
    slot.used = true;
    task.since = clock_.seconds();
    slot.sent.emplace(next_id_++, std::move(task));
  }

  void dispatch() {
    while (!paused_.empty() && paused_.begin()->first <= now_) {
      waiting_.push_front(std::move(paused_.extract(paused_.begin()).mapped()));
    }
    for (Slot& slot : slots_) {
      if (!slot.waiting.empty() && !slot.process) start(slot);
      while (!slot.waiting.empty() && has_room(slot, slot.waiting.front())) send_first(slot.waiting, slot);
    }
    while (!waiting_.empty()) {
      Slot& slot = *std::ranges::min_element(
          slots_, {}, [&](const Slot& one) { return std::pair(!has_room(one, waiting_.front()), one.sent.size()); });
      if (!has_room(slot, waiting_.front())) return grow();
      send_first(waiting_, slot);
    }
  }

  /// Doubles the processes at most, since a start may cost seconds of imports.
  void grow() {
    if (now_ - std::max(waiting_.front().since, grown_at_) < patience_seconds) return;
    const auto ready = std::ranges::count(slots_, true, &Slot::ready);
    const auto starting = std::ranges::count_if(slots_, [](const Slot& slot) { return slot.process && !slot.ready; });
    auto more = std::min(std::max<std::ptrdiff_t>(1, ready), std::ssize(waiting_)) - starting;
    for (Slot& slot : slots_) {
      if (!slot.process && more-- > 0) start(slot);
    }
  }

  void fail_all() {
    const auto fail = [&](const Task& task) { task.call.done({Kind::failed, {}, broken_}); };
    for (Slot& slot : slots_) {
      const Slot old = std::exchange(slot, {});
      for (const auto& [id, task] : old.sent) fail(task);
      std::ranges::for_each(old.waiting, fail);
    }
    std::ranges::for_each(std::exchange(waiting_, {}), fail);
  }

  /// The end of its input lets an idle program close its files.
  void shut_down() {
    for (Slot& slot : slots_) {
      if (!slot.ready || !slot.sent.empty()) slot.process.reset();
      if (slot.process) slot.process->close_input();
    }
    const double deadline = steady_seconds() + farewell_seconds;
    for (Slot& slot : slots_) {
      while (slot.process && !slot.process->status() && steady_seconds() < deadline) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      slot.process.reset();
    }
  }

  const Options options_;
  std::vector<Slot> slots_;
  std::deque<Task> waiting_;
  /// These calls have failed. The key is the time of their next try.
  std::multimap<double, Task> paused_;
  AwakeClock clock_;
  double now_ = 0, next_tick_ = 0, grown_at_ = 0;
  OutputRation ration_;
  std::int64_t next_id_ = greeting_id + 1, failed_starts_ = 0;
  std::size_t sessions_ = 0;
  /// `broken_` says why no process can start, once that is so.
  std::string first_failed_start_, broken_;

  Descriptor bell_;
  std::mutex mutex_;
  std::vector<Task> submitted_;
  // The thread comes last, so that it has ended before any other member does.
  std::jthread thread_;
};

ProcessPool::ProcessPool(Options options) : loop_(std::make_unique<Loop>(std::move(options))) {}

ProcessPool::~ProcessPool() = default;

void ProcessPool::call(Call call, std::shared_ptr<Session> session) {
  loop_->submit({std::move(call), std::move(session)});
}

void ProcessPool::attempt(Call call, bool alone, std::stop_token abandon) {
  loop_->submit({.call = std::move(call), .alone = alone, .abandon = std::move(abandon)});
}

std::shared_ptr<ProcessPool::Session> ProcessPool::new_session(bool alone) {
  return std::make_shared<Session>(Session{alone});
}

CallResult call_once(ProcessPool::Options options, std::string request, double seconds) {
  std::promise<CallResult> promise;
  ProcessPool pool(std::move(options));
  pool.call({[&] { return request; }, seconds, [&](CallResult result) { promise.set_value(std::move(result)); }});
  return promise.get_future().get();
}

}  // namespace troupe
