#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/io/formats/json.hpp>

/// This file describes calls to the user's own code, in another process or behind a URL.
namespace troupe {

inline constexpr std::size_t max_answer_bytes = std::size_t{16} << 20;

struct CallResult {
  enum class Kind : std::uint8_t {
    answered,
    /// The other side has refused the call, or cannot start.
    failed,
    timed_out,
    /// The call's tries are used up, or its session's process is gone.
    lost,
  };

  Kind kind = Kind::answered;
  Json answer;
  /// This says why there is no answer. It may be a traceback.
  std::string problem;
  /// Whether a session's lost call was not alone in its process, or had not reached that process.
  bool blameless = false;
};

/// One call to the user's code. Its two functions run on a pool's thread, and must neither throw nor block.
struct Call {
  /// This function returns a JSON object. It is called at each try, so that a call that waits takes little memory.
  std::function<std::string()> request;
  /// Each try has this long, from when it is sent.
  double seconds = 60;
  /// This function is called once, unless the pool ends first.
  std::function<void(CallResult)> done;
};

/// An event in a pool, for a log.
struct CallNotice {
  /// The name is "joined", "output", "timeout", "lost", "restart" or "retry".
  std::string name;
  /// The slot is the process's place in its pool. A pid of 0 stands for no process.
  std::int64_t slot = 0, pid = 0;
  std::string text;
};

/// Reads JSON as Python writes it: NaN and Infinity become null. Returns nothing if the text is not JSON.
std::optional<Json> parse_answer(std::string_view text);

/// Returns a request with one more member, which is JSON text or else empty for `{}`. It goes in as it is, so that an
/// integer of any length stays what it is.
std::string with_member(const Json& request, std::string_view name, std::string_view json);

/// Returns half a second after the first failure, and twice as long after each further one, up to a minute.
double pause_before_retry(std::int64_t failures);

/// Returns the start of `text`, on one line that is safe on a terminal.
std::string excerpt(std::string_view text);

/// Returns the "error" that an answer reports as text, or an empty string if it has none.
std::string error_in(const Json& answer);

}  // namespace troupe
