#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <utility>

#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/plan/setup.hpp>
#include <troupe/engine/weights/staging.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/models/recordings.hpp>

namespace troupe {

/// A store that hands things that cannot travel from one actor to another in the same process. The message carries the
/// ticket.
template <class T>
class TicketStore {
 public:
  std::int64_t put(T item) {
    const std::scoped_lock lock(mutex_);
    items_.emplace(next_, std::move(item));
    return next_++;
  }

  T take(std::int64_t ticket) {
    const std::scoped_lock lock(mutex_);
    auto node = items_.extract(ticket);
    ensure(!node.empty(), "a ticket is used once, in the process that gave it");
    return std::move(node.mapped());
  }

 private:
  std::mutex mutex_;
  std::map<std::int64_t, T> items_;
  std::int64_t next_ = 0;
};

/// The state that the actors of one process share, for as long as they have one coordinator. Each member may be used
/// from any thread.
class Process : public std::enable_shared_from_this<Process> {
 public:
  /// Makes the only process of a job.
  Process(std::shared_ptr<const Setup> own_setup, std::shared_ptr<ucx::Context> context)
      : Process(std::move(own_setup), std::move(context), nullptr, false) {}

  /// Makes one of several processes, which serves the others. `core_table` is null if it has its cores to itself.
  Process(std::shared_ptr<const Setup> own_setup, std::shared_ptr<ucx::Context> context,
          std::shared_ptr<SharedSegment> core_table, bool serves = true)
      : Process(own_setup->config, std::move(context), std::move(core_table), serves) {
    setup = std::move(own_setup);
  }

  /// Makes a process for a checkpoint engine without a job, which has no setup.
  Process(RunConfig own_config, std::shared_ptr<ucx::Context> context,
          std::shared_ptr<SharedSegment> core_table = nullptr, bool serves = true)
      : config(std::move(own_config)),
        roles(config),
        cores(static_cast<int>(config.run.threads.value_or(available_cores())), std::move(core_table)),
        ucx(std::move(context)),
        server_(serves ? std::make_unique<ucx::Server>(ucx) : nullptr) {}

  /// Returns the address of this process's UCX server, which is empty in a job of one process.
  std::string server() const { return server_ ? server_->address() : ""; }

  const RunConfig config;
  const RoleTable roles;
  std::shared_ptr<const Setup> setup;
  CoreShare cores;
  const std::shared_ptr<ucx::Context> ucx;
  TicketStore<std::shared_ptr<Sink>> sinks;
  /// This holds what has to outlive its role, because another role may still be reading it.
  TicketStore<std::shared_ptr<void>> kept;
  Recordings recordings;
  /// A stop request reaches a role in the middle of a pass over the model, which a message cannot.
  std::stop_source halting;

 private:
  // The server comes last, so that it has stopped before any bucket is freed.
  std::unique_ptr<ucx::Server> server_;
};

}  // namespace troupe
