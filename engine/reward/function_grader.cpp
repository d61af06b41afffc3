#include <condition_variable>
#include <deque>
#include <mutex>
#include <stop_token>
#include <thread>

#include <troupe/engine/reward/grader.hpp>

namespace troupe {
namespace {

// A function cannot be killed. One that is still busy after this long is left to itself.
constexpr std::chrono::seconds ending_time{5};

/// The threads share this state, and may outlive the grader.
struct Bench {
  explicit Bench(RewardPart own_part) : part(std::move(own_part)) {}

  Verdict grade(const Group& group) const {
    const Task& task = group.task;
    Verdict verdict;
    try {
      for (const Trajectory& sample : group.samples) {
        if (ending.stop_requested()) break;
        verdict.scores.push_back(
            {part.function({part.text_of(sample), task.answer, task.source, task.fields, sample.messages})});
      }
    } catch (const std::exception& error) {
      verdict.problem = *error.what() != '\0' ? error.what() : "an exception without a message";
    } catch (...) {
      verdict.problem = "an exception of unknown type";
    }
    return verdict;
  }

  void work() {
    for (std::unique_lock lock(mutex);;) {
      changed.wait(lock, [&] { return ending.stop_requested() || !waiting.empty(); });
      if (ending.stop_requested()) return;
      const auto [group, done] = std::move(waiting.front());
      waiting.pop_front();
      ++busy;
      lock.unlock();
      Verdict verdict = grade(*group);
      lock.lock();
      --busy;
      if (ending.stop_requested()) return changed.notify_all();
      done(std::move(verdict));
    }
  }

  const RewardPart part;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<std::shared_ptr<const Group>, Grader::Done>> waiting;
  std::stop_source ending;
  int busy = 0;
};

class FunctionGrader final : public Grader {
 public:
  explicit FunctionGrader(const RewardPart& part) : bench_(std::make_shared<Bench>(part)) {
    while (std::ssize(threads_) < part.settings.workers.value_or(1)) threads_.emplace_back(&Bench::work, bench_);
  }

  FunctionGrader(const FunctionGrader&) = delete;
  FunctionGrader& operator=(const FunctionGrader&) = delete;
  ~FunctionGrader() override {
    std::unique_lock lock(bench_->mutex);
    bench_->ending.request_stop();
    bench_->waiting.clear();
    bench_->changed.notify_all();
    const bool idle = bench_->changed.wait_for(lock, ending_time, [&] { return bench_->busy == 0; });
    lock.unlock();
    for (std::thread& thread : threads_) idle ? thread.join() : thread.detach();
  }

  void score(const std::shared_ptr<const Group>& group, const Done& done) override {
    const std::scoped_lock lock(bench_->mutex);
    bench_->waiting.emplace_back(group, done);
    bench_->changed.notify_one();
  }

 private:
  std::shared_ptr<Bench> bench_;
  std::vector<std::thread> threads_;
};

}  // namespace

std::unique_ptr<Grader> function_grader(const RewardPart& part) { return std::make_unique<FunctionGrader>(part); }

}  // namespace troupe
