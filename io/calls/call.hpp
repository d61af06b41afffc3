#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/io/formats/json.hpp>

/// Calls to the user's own code, in another process or behind a URL.
namespace troupe {

inline constexpr std::size_t max_answer_bytes = std::size_t{16} << 20;

struct CallResult {
  enum class Kind : std::uint8_t {
    answered,
    /// The other side has refused it, or cannot start.
    failed,
    timed_out,
    /// Its tries are used up, or its session's process is gone.
    lost,
  };

  Kind kind = Kind::answered;
  Json answer;
  /// Why there is no answer: a traceback, for one.
  std::string problem;
  /// A session's call that is lost was not alone in its process, or had not reached it.
  bool blameless = false;
};

/// Both functions run on a pool's thread, and must neither throw nor block.
struct Call {
  /// Gives a JSON object. It is asked at each try, so that a call that waits takes little memory.
  std::function<std::string()> request;
  /// Each try has this long, from when it is sent.
  double seconds = 60;
  /// Called once, unless the pool ends first.
  std::function<void(CallResult)> done;
};

/// What happens in a pool, for a log.
struct CallNotice {
  /// "joined", "output", "timeout", "lost", "restart" or "retry".
  std::string name;
  /// The process's place in its pool. A pid of 0 stands for no process.
  std::int64_t slot = 0, pid = 0;
  std::string text;
};

/// Reads JSON as Python writes it: NaN and Infinity become null. Nothing if it is not JSON.
std::optional<Json> parse_answer(std::string_view text);

/// Returns a request with one more member, which is JSON text or else empty for `{}`. It goes in as it is, so that an
/// integer of any length stays what it is.
std::string with_member(const Json& request, std::string_view name, std::string_view json);

/// Half a second after the first failure, and twice as long after each further one, up to a minute.
double pause_before_retry(std::int64_t failures);

/// The start of `text`, on one line that is safe on a terminal.
std::string excerpt(std::string_view text);

/// The "error" that an answer reports, as text; empty if it has none.
std::string error_in(const Json& answer);

}  // namespace troupe
