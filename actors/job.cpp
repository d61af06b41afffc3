#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <troupe/actors/job.hpp>
#include <troupe/actors/join_server.hpp>
#include <troupe/actors/role_actor.hpp>
#include <troupe/actors/thread_workers.hpp>
#include <troupe/engine/checkpoint/held_out.hpp>
#include <troupe/engine/checkpoint/run_folder.hpp>
#include <troupe/engine/cluster/meeting.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/memory/sizing.hpp>
#include <troupe/engine/report/page.hpp>
#include <troupe/io/signals.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/cpu/repeatable.hpp>

namespace troupe {
namespace {

// The monitor has this long to write its logs out, and so have the other roles to end.
constexpr double ending_seconds = 120;

/// Owns the coordinator and the workers, from the calling thread, until the run has ended. When a trainer is lost,
/// all roles of process 0 make way for new ones, which resume from the last checkpoint. So whatever is on its way from
/// the versions that are lost finds nobody to take it.
class Job {
 public:
  /// At `ends_at` the job saves and stops.
  Job(const JobOptions& options, const Network& network, const Invitation& invitation,
      std::shared_ptr<ucx::Context> context, std::shared_ptr<Plan> plan, double ends_at)
      : options_(options),
        plan_(std::move(plan)),
        ucx_(std::move(context)),
        ends_at_(ends_at),
        core_table_(options.placement ? CoreShare::make_table() : nullptr),
        actors_(options.placement ? std::optional(plan_->config.cluster.timeout_seconds) : std::nullopt),
        self_(actors_.system()),
        threads_(actors_.system(), options.roles) {
    if (!options.placement) return;
    join_server_ = std::make_unique<JoinServer>(actors_, self_, plan_->config, *options.placement, network, invitation,
                                                core_table_->id());
  }

  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { end_roles(); }

  Outcome run() {
    for (;;) {
      Outcome outcome = coordinate();
      const bool restarts = join_server_ && outcome.restarts;
      // A scheduler's signal can kill a worker before that has set its handler.
      if (restarts && halt_) outcome.failure = {};
      const auto given_up = restarts && !halt_ ? join_server_->restart_trainers(outcome.failure) : std::nullopt;
      if (given_up) outcome.failure = *given_up;
      const bool ends = !restarts || halt_ || given_up;
      close_logs(outcome, ends);
      if (ends) return outcome;
      start_over();
    }
  }

  int signal() const { return halt_.value_or(Halt()).signal; }

 private:
  /// Runs one coordinator to its end.
  Outcome coordinate() {
    auto process =
        join_server_ ? std::make_shared<Process>(plan_, ucx_, core_table_) : std::make_shared<Process>(plan_, ucx_);
    // This pointer has a count of its own, of the roles that start_over() waits for.
    Process* const address = process.get();
    context_.process = {address, [owner = std::move(process)](Process*) mutable { owner.reset(); }};
    // The tensors are moved out, so that their files close once they are read: that checkpoint is removed later on.
    context_.coordinator = spawn_coordinator(actors_.system(), context_.process,
                                             {plan_, std::exchange(plan_->initial_tensors, {}), audience()}, self_);
    self_->monitor(context_.coordinator);
    for (bool told = false; !outcome_; serve(0.05)) {
      if (halt_ && !std::exchange(told, true)) self_->send(context_.coordinator, *halt_);
    }
    halt_workers();
    return std::exchange(outcome_, std::nullopt).value_or(Outcome());
  }

  Audience audience() const {
    if (options_.listeners.empty()) return {options_.show_progress};
    return {options_.show_progress, [listeners = options_.listeners, control = Control::Wishes::control_of(wishes_),
                                     failure = listeners_failure_](const std::string& name, const Json& line) {
              const RunEvent event{name, line.value("step", std::int64_t{-1}), to_text(line)};
              try {
                for (const Listener& listener : listeners) listener(event, control);
              } catch (...) {
                *failure = failure_of(std::current_exception(), "listener", 0, 0);
                throw;
              }
            }};
  }

  void add_wished_samplers() {
    if (halt_ || !context_.monitor || context_.process->halting.stop_requested()) return;
    if (is_supervised_learning(plan_->config)) return;
    for (int count = wishes_->rollout_workers.exchange(0); count > 0; --count) {
      if (join_server_) {
        join_server_->add_sampler();
      } else {
        const std::int64_t rank = plan_->config.rollout.workers + extra_samplers_++;
        const std::size_t last_slot = std::ranges::max(places_of(plan_->config), {}, &Place::slot).slot;
        threads_.start(context_, {sampler_role, rank, "", last_slot + extra_samplers_});
      }
    }
  }

  /// Handles a message, if one comes in time.
  void serve(double seconds) {
    self_->receive([&](const std::vector<caf::actor>& handles) { start_workers(handles); },
                   [&](const Hello& hello, const caf::actor& agent) { join_server_->greet(hello, agent); },
                   [&](const Failed& worker) {
                     threads_.has(worker) ? threads_.replace(context_, worker) : join_server_->replace(worker);
                   },
                   [&](Wished listener) {
                     wishes_->rollout_workers += static_cast<int>(listener.more_samplers);
                     if (listener.stops) wishes_->stop = true;
                   },
                   [&](Halt halt) { halt_ = halt_.value_or(halt); }, [&](Stopping) { halt_workers(); },
                   [&](const Outcome& outcome) { outcome_ = outcome; },
                   [&](const caf::down_msg& down) {
                     if (down.source == context_.coordinator) {
                       outcome_ = Outcome{.failure = {"coordinator", 0, actors_.system().render(down.reason)}};
                     } else if (join_server_) {
                       join_server_->on_down(down);
                     }
                   },
                   caf::after(timespan_of(seconds)) >> [] {});
    actors_.drop_silent_links();
    if (join_server_) join_server_->tick();
    const int signal = options_.stop_on_signals ? StopSignals::received() : 0;
    if (!halt_ && (signal != 0 || steady_seconds() > ends_at_ || wishes_->stop)) halt_ = Halt{signal};
    add_wished_samplers();
  }

  void start_workers(const std::vector<caf::actor>& handles) {
    context_ = RoleContext::from(context_.process, handles);
    for (const Place& place : options_.placement ? options_.placement->threads : places_of(plan_->config))
      threads_.start(context_, place);
    if (join_server_) return join_server_->open(handles, text_of(*plan_));
    if (const std::string warning = unused_gpus_warning(plan_->config, host_name(), visible_gpus()); !warning.empty()) {
      self_->send(context_.monitor, make_event("warning", "coordinator", 0, -1, warning));
    }
  }

  void halt_workers() {
    context_.process->halting.request_stop();
    if (join_server_) join_server_->halt();
  }

  void close_logs(Outcome& outcome, bool job_ends) {
    if (join_server_) join_server_->close();
    if (!context_.monitor) return;
    if (job_ends) {
      self_->send(context_.monitor, make_event("end", "coordinator", 0, outcome.step, "",
                                               {{"peak_memory_mib", std::round(peak_memory_mib())}}));
    }
    self_->request(context_.monitor, timespan_of(ending_seconds), Flush{.is_last = true})
        .receive(
            [&](Done) {
              if (outcome.failure.reason.empty()) outcome.failure = *listeners_failure_;
            },
            [&](const caf::error& error) {
              if (!outcome.failure.reason.empty()) return;
              outcome.failure = {"monitor", 0, "the logs could not be written: " + actors_.system().render(error)};
            });
  }

  void end_roles() {
    if (!context_.process) return;
    context_.process->halting.request_stop();
    threads_.end_all();
    for (const caf::actor& role :
         {caf::actor_cast<caf::actor>(context_.coordinator), caf::actor_cast<caf::actor>(context_.monitor)}) {
      if (role) caf::anon_send_exit(role, caf::exit_reason::user_shutdown);
    }
    context_ = {};
  }

  void start_over() {
    // Each role holds the Process until the role has ended.
    const std::weak_ptr<Process> process = context_.process;
    end_roles();
    for (AwakeClock clock; !process.expired(); serve(0.005)) {
      if (clock.seconds() < ending_seconds) continue;
      throw Error(
          "a trainer was lost, and the reward, the checkpoint writer or another role of this process did not end "
          "within {} s. The same command goes "
          "on",
          ending_seconds);
    }
    rewind(*plan_);
  }

  const JobOptions& options_;
  std::shared_ptr<Plan> plan_;
  std::shared_ptr<ucx::Context> ucx_;
  double ends_at_;
  std::shared_ptr<SharedSegment> core_table_;
  ActorSystem actors_;
  caf::scoped_actor self_;
  ThreadWorkers threads_;
  std::unique_ptr<JoinServer> join_server_;
  RoleContext context_;
  std::shared_ptr<Control::Wishes> wishes_ = std::make_shared<Control::Wishes>();
  /// This holds a failure that comes when the coordinator has finished. The monitor's thread writes it.
  std::shared_ptr<Failed> listeners_failure_ = std::make_shared<Failed>();
  std::int64_t extra_samplers_ = 0;
  std::optional<Halt> halt_;
  std::optional<Outcome> outcome_;
};

/// Returns the invitation as far as it is known before process 0 listens.
Invitation invitation_for(const RunConfig& config, const std::optional<SchedulerTask>& task) {
  if (task && !task->master.empty()) return agreed_invitation(config, *task);
  return {task ? task->job : "", "", static_cast<std::uint16_t>(config.cluster.port.value_or(0)), tls::make_secret(),
          config.cluster.timeout_seconds};
}

/// The run has its result by now, which a page that cannot be written must not change.
void leave_report(const fs::path& run_folder) try {
  write_file(run_folder / report_name, report_page({run_folder}));
} catch (const std::exception& error) {
  Terminal().line(fmt::format("warning: there is no {}: {}", report_name, error.what()));
}

}  // namespace

void Control::add_rollout_worker() const {
  if (wishes_) ++wishes_->rollout_workers;
}

void Control::stop() const {
  if (wishes_) wishes_->stop = true;
}

RunResult run_job(RunConfig config, const JobOptions& options) {
  fit_own_parts(config, options.own);
  const double minutes = config.run.max_minutes, ends_at = minutes > 0 ? steady_seconds() + 60 * minutes : HUGE_VAL;
  // This comes before the model is fetched and the data read, which may take minutes.
  const RunConfig whole = completed(config);
  if (whole.run.deterministic && !make_mkl_repeatable()) {
    throw InputError(
        "{}: run.deterministic comes too late, since this program has computed before. Start it with MKL_CBWR=AUTO",
        whole.source);
  }
  if (!options.placement || (whole.cluster.hosts.empty() && !options.placement->task)) require_devices(whole);
  const Invitation invitation = invitation_for(whole, options.placement ? options.placement->task : std::nullopt);
  const Network network = options.placement
                              ? choose_network(whole, options.placement->several_hosts, invitation.address)
                              : loopback_network();
  auto context = std::make_shared<ucx::Context>(network.devices, invitation.secret);
  std::optional<PreparingSign> sign;
  if (options.placement && options.placement->task) sign.emplace(whole.run.dir, options.placement->task->job);
  restore_base(whole, /*has_lock=*/false);
  const auto plan = std::make_shared<Plan>(make_plan(config, {options.reward, options.allow_changes, options.tools}));
  plan->config.cluster.is_one_process = !options.placement;
  plan->config.trainer.micro_batch_tokens = micro_batch_size(plan->config, workload_of(*plan), host_memory_mib());
  plan->evaluates = options.evaluates;
  plan->own = options.own;

  const File lock = claim_run_folder(plan->config, plan->resume);
  use_caching_allocator();
  std::optional<StopSignals> signals;
  if (options.stop_on_signals) signals.emplace();

  std::optional<Job> job(std::in_place, options, network, invitation, std::move(context), plan, ends_at);
  sign.reset();
  const Outcome outcome = job->run();
  const int signal = job->signal();
  job.reset();
  release_cached_memory();
  if (!options.evaluates) leave_report(config.run.dir);
  if (const Failed& failure = outcome.failure; !failure.reason.empty()) {
    if (failure.kind == Failed::Kind::bad_input) throw InputError("{}", failure.reason);
    throw Error("{} {} failed: {}", failure.role, failure.rank, failure.reason);
  }
  if (!outcome.complete) return {.step = outcome.step, .signal = signal};
  if (options.evaluates) return {};
  // The last passes ended after the last checkpoint was written.
  if (whole.validation.keep_best) {
    prune_checkpoints(config.run.dir, whole.checkpoint.keep, best_steps(config.run.dir));
  }
  return {.step = outcome.step, .final_model = fs::path(config.run.dir) / "final"};
}

}  // namespace troupe
