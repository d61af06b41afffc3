#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

/// These classes offer the checkpoint engine without a job. They move versions of any tensors from one process to any
/// number of others, over UCX. One thread at a time may use a sender or a receiver.
namespace troupe {

using NamedTensors = std::map<std::string, at::Tensor>;

class TensorSender {
 public:
  struct Options {
    /// This has the meaning of cluster.interface. Receivers on other hosts need an interface that leads to them.
    std::string interface = "lo";
    double bucket_mib = 64;
  };

  /// While the sender lives, `folder` holds invitation.json, with its address and secret.
  explicit TensorSender(const std::filesystem::path& folder);
  TensorSender(const std::filesystem::path& folder, const Options& options);
  ~TensorSender();

  /// Copies the tensors, which must be dense, and waits for no receiver. Versions must rise, from 0 or more.
  void publish(std::int64_t version, const NamedTensors& tensors);
  /// Whether that many receivers have pulled the newest version within `seconds`. Ask before the sender ends.
  bool wait_for(std::int64_t receivers, double seconds);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

class TensorReceiver {
 public:
  struct Version {
    std::int64_t number = 0;
    /// The tensors lie in the host's memory. Other receivers may be reading them until the next pull, so change only
    /// copies.
    NamedTensors tensors;
  };

  /// `folder` has the sender's invitation.json, or a copy. Throws Error if no sender is found there within `seconds`.
  explicit TensorReceiver(const std::filesystem::path& folder, double seconds = 60);
  ~TensorReceiver();

  /// Returns the newest version after the last one that it returned, whole and verified. Returns nothing after
  /// `seconds`, while the transfer goes on. Throws Error once the sender has ended or is lost.
  std::optional<Version> pull(double seconds);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe
